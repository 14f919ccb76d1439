"""The protocol that all of our guides follow."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions.util import sum_rightmost
from torch import Tensor, nn
from torch.distributions import biject_to

from ..model.data import Data, as_called
from ..model.describing import describe
from ..model.description import Description, Site
from ..model.sites import Message
from ..runtime import isolated, resolve_seed


class Guide(nn.Module, ABC):
    """A Pyro guide that shapes itself to a model when it first sees data.

    A family writes `setup`, which makes its `nn.Parameter`s, and `draw`, which gives each latent
    site a value through `sample_site` or `emit`. Everything is written once, in torch; `svi`
    compiles it.
    """

    particles = 1
    """How many draws a step `svi` takes by default."""
    patience = 0
    """The fewest steps that a compiled fit searches, for a family whose loss pauses on plateaus."""
    haste = 1.0
    """How much sooner a search must earn its steps, for a family whose late gains help no one."""
    tempering = 0
    """The steps over which a new fit brings the likelihood in, so that it follows several modes."""
    needs_all_rows = False
    """Whether `draw` reads the data, and so cannot be trained in minibatches."""
    draw_elements = 0
    """The size of the largest tensor that a draw makes, where that exceeds the model's own."""
    scoring_work = 0
    """What a draw's log density costs the free energy, in rows times latent values."""
    trains_on_bound = True
    """Whether the loss of a training step estimates the free energy that the posterior reports."""
    starting_options = ("init_loc",)
    """The options that say only where a fit starts, and so are not saved."""
    options: dict[str, Any]
    """The other keywords that the guide was made with."""
    example: Data | None = None
    """The arguments that it was set up on."""

    def __new__(cls, *args: Any, **options: Any) -> Self:
        guide = super().__new__(cls)
        vars(guide)["options"] = {
            name: dict(value) if isinstance(value, Mapping) else value
            for name, value in options.items()
            if name not in ("model", *cls.starting_options)
        }
        return guide

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        if not callable(model):
            raise TypeError(f"a guide takes the model, not a {type(model).__name__}")
        self._model = (model,)  # Not a submodule: its parameters are not the guide's.
        self.sites: dict[str, Site] = {}
        """The model's latent sites in their order, once the guide is set up."""

    @property
    def model(self) -> Callable[..., Any]:
        """The model to pass beside this guide under stock Pyro."""
        return self._model[0]

    @property
    def lr(self) -> float | None:
        """The learning rate that suits the guide once it is set up; None leaves it to `svi`."""
        return None

    @abstractmethod
    def setup(self, description: Description) -> None:
        """Make the parameters for `self.sites`."""

    @abstractmethod
    def draw(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Sample every latent site. The arguments are the model's."""

    def adapt(self, model: Callable[..., Any]) -> Callable[..., Any]:
        """The model that `svi` fits and the posterior runs, for a family that acts inside it."""
        return model

    def start_at(self, values: Mapping[str, Tensor]) -> None:
        """Centre the guide on these values of the sites, for a warm start from another method."""
        raise NotImplementedError(f"{type(self).__name__} starts only from a fit of its own kind")

    def training_context(self, drawn: Mapping[str, Message]) -> AbstractContextManager[Any]:
        """What the model runs under in a training step, given the guide's sites."""
        return nullcontext()

    def prepare(self, description: Description) -> None:
        """Set the guide up, unless it is already."""
        description.require_continuous(type(self).__name__)
        if description.row_latents:
            description.require_every_row()
        if not self.sites:
            self.sites = description.latents
            try:
                self.setup(description)
            except BaseException:
                self.sites = {}
                raise
            for parameter in self.parameters():  # Or stock Pyro would train a copy.
                parameter.data = parameter.data.contiguous()
            sample = description.sample
            self.example = sample.with_tensors([t.detach() for t in sample.tensors.values()])

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if not self.sites:
            with isolated(resolve_seed(None)):
                self.prepare(describe(self.model, as_called(args, kwargs)))
        store = pyro.get_param_store()
        for name, parameter in self.named_parameters(type(self).__name__):
            if not parameter.requires_grad:  # Pyro would thaw it.
                continue
            if name in store and store[name] is not parameter:
                del store[name]  # Another guide's, which Pyro would otherwise train in its place.
            pyro.param(name, parameter)
        return self.draw(*args, **kwargs)

    def sample_site(self, name: str, distribution: Any) -> Tensor:
        """Sample a latent site, from a distribution of its shape, in the model's own plates."""
        site = self.sites[name]
        distribution = distribution.to_event(site.event_dim - distribution.event_dim)
        with _InPlates(site.plates):
            return pyro.sample(name, distribution)

    def sample_auxiliary(self, label: str, distribution: Any, **infer: Any) -> Tensor:
        """Sample a site that the model lacks. Its log density counts towards the guide's."""
        name = f"_{type(self).__name__}_{label}"
        return pyro.sample(name, distribution, infer={"is_auxiliary": True, **infer})

    def emit(self, name: str, unconstrained: Tensor) -> Tensor:
        """Give a site the value that `unconstrained`, made from auxiliary draws, maps to."""
        site = self.sites[name]
        transform = biject_to(site.support)
        value = transform(unconstrained)
        log_det = transform.log_abs_det_jacobian(unconstrained, value)
        log_det = sum_rightmost(log_det, log_det.dim() - value.dim() + site.event_dim)
        return self.sample_site(name, dist.Delta(value, -log_det, event_dim=site.event_dim))

    def unconstrain(self, name: str, value: Tensor) -> Tensor:
        """A site's value in unconstrained space."""
        site = self.sites[name]
        value = torch.as_tensor(value).detach().to(site.typical)
        if value.shape != site.typical.shape:
            raise ValueError(
                f"the site {name!r} has shape {tuple(site.typical.shape)}, not {tuple(value.shape)}"
            )
        return biject_to(site.support).inv(value).clone(memory_format=torch.contiguous_format)


class _InPlates(pyro.poutine.messenger.Messenger):
    """Marks a site as inside the model's plates, without entering them a second time."""

    def __init__(self, plates: tuple[Any, ...]) -> None:
        super().__init__()
        self.plates = plates

    def _pyro_sample(self, msg: Message) -> None:
        msg["cond_indep_stack"] = self.plates + msg["cond_indep_stack"]
