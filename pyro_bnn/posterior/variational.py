"""A posterior that is a fitted guide."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule
from torch import Tensor, nn
from torch.distributions import biject_to

from ..distributions.tools import unwrap
from ..guides import Guide
from ..model.data import Data, bind
from ..model.dataset import Dataset
from ..model.parameters import Parameters
from ..model.sites import Message
from ..model.snapshot import snapshot
from ..objectives.elbo import elbo_terms, run_guide
from ..runtime import progress_bar
from .base import Posterior
from .diagnostics import Diagnostics
from .estimate import Estimate
from .evaluation import concatenate, read_misfit
from .network import NetworkModel
from .vectorise import Tensors


def _evict_namesakes(guide: Any, args: Any) -> None:
    """A `PyroModule` would take over another guide's values of the same names from Pyro's store."""
    store = pyro.get_param_store()
    stored = dict(store.named_parameters())
    for own, parameter in guide.named_parameters(guide._pyro_name):
        for name in {own, own.removesuffix("_unconstrained")}:
            if stored.get(name, parameter) is not parameter:
                del store[name]


class GuidePosterior(Posterior):
    """What `svi` and `from_guide` return: a posterior that draws from a fitted guide."""

    def __init__(
        self,
        model: Callable[..., Any],
        guide: Callable[..., Any],
        parameters: Parameters,
        dataset: Dataset | None,
        diagnostics: Diagnostics,
        history: Mapping[str, np.ndarray] | None = None,
        *,
        guide_data: Data | None = None,
    ) -> None:
        super().__init__(model, parameters, dataset, diagnostics, history)
        self._guide = guide
        self._guide_data = guide_data or (dataset.data if dataset else bind(guide, None, None))

    @property
    def guide(self) -> Any:
        own = {name: value.clone() for name, value in self._parameters.values.items()}
        parameters = self._parameters.with_values(own)
        if isinstance(self._guide, nn.Module):
            with parameters.active():
                (copy,) = snapshot(self._guide)
            if isinstance(copy, PyroModule):
                copy.register_forward_pre_hook(_evict_namesakes)
            return copy

        def guide(*args: Any, **kwargs: Any) -> Any:
            with parameters.active():
                return self._guide(*args, **kwargs)

        return guide

    @property
    def _draws_read_rows(self) -> bool:
        guide = self._guide
        return super()._draws_read_rows or (isinstance(guide, Guide) and guide.needs_all_rows)

    @property
    def _draw_elements(self) -> int:
        return self._guide.draw_elements if isinstance(self._guide, Guide) else 0

    @cached_property
    def _sites(self) -> dict[str, Message]:
        with self._parameters.running(0), torch.no_grad():
            return run_guide(self._guide, self._guide_data)

    @cached_property
    def _shapes(self) -> dict[str, torch.Size]:
        return {
            name: msg["value"].shape
            for name, msg in self._sites.items()
            if not (msg["is_observed"] or msg["infer"].get("is_auxiliary"))
        }

    def _chunks(self, count: int, seed: int) -> Iterator[Tensors]:
        names = list(self._shapes)

        def draw() -> Tensors:
            sites = run_guide(self._guide, self._guide_data)
            return {name: sites[name]["value"] for name in names}

        return self._kept_chunks(draw, count, seed)

    def free_energy_terms(
        self, *, draws: int | None = None, seed: int, progress: bool | None = False
    ) -> tuple[Tensor, Tensor]:
        return self._terms(draws, seed, progress, training=False)

    def training_objective(self, *, draws: int | None = None, seed: int | None = None) -> Estimate:
        """The loss that the guide trains on, over all rows. Unlike `free_energy` it is no bound.

        For `Implicit` it has the linearised entropy, and for `Tilted` the tilting prior.
        """

        def compute(draws: int | None, seed: int) -> Estimate:
            return Estimate.of_mean(self._terms(draws, seed, False, training=True)[1])

        return self._estimates.get("training_objective", draws, seed, compute)

    @property
    def _scoring_work(self) -> int:
        own = self._guide.scoring_work if isinstance(self._guide, Guide) else 0
        return super()._scoring_work + own

    @property
    def trains_on_bound(self) -> bool:
        """Whether `training_objective` is the free energy."""
        return not isinstance(self._guide, Guide) or self._guide.trains_on_bound

    def _terms(
        self,
        draws: int | None,
        seed: int,
        progress: bool | None,
        *,
        training: bool,
        misfit: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`misfit` is what `_misfit` would return, if that is known."""
        description, count = self.dataset.description, self._count(draws)
        description.require_targets()
        self._require_every_latent()
        if not self._has_density:
            raise ValueError("the guide is a point mass, at least in part, so it has no density")

        network = None if training else NetworkModel.of(description, count)

        def terms(block: Data) -> Tensors:
            arguments = network or self._model, self._guide, block, description.scored_axes
            return elbo_terms(*arguments, guide_data=self._guide_data, training=training)._asdict()

        def on(block: Data) -> Tensors:
            """One seed gives the same draws for each block of rows, and the same as `_chunks`."""
            return concatenate(self._fresh_chunks(partial(terms, block), count, seed))

        cost = (network or description).row_cost * min(self._chunk_size, count)
        blocks = self.dataset.blocks(cost, whole=self._draws_read_rows)
        first = next(blocks)
        whole = description.count_rows(first) == description.rows.count
        if training or self._draws_read_rows or (whole and misfit is None):
            rows: Any = 0.0
            with progress_bar("free energy", description.rows.count, progress) as bar:
                for block in chain([first], blocks):
                    found = on(block)
                    rows = rows + found["rows"].double()
                    bar.update(description.count_rows(block))
        else:  # The KL is needed once, and without it a block can hold far more rows.
            found = on(first.take(description.rows.input_axes, torch.tensor([0, 0])))
            rows = self._misfit(count, seed, progress) if misfit is None else misfit
        fit = rows + found["other"]
        return fit + found["sampled_kl"], fit + found["kl"]

    def _misfit(self, count: int, seed: int, progress: bool | None) -> Tensor:
        """The negative log likelihood of all rows, at each draw."""
        evaluation = self.evaluation(draws=count, seed=seed).changed(progress=progress, runner=None)
        read = partial(read_misfit, evaluation.description)
        return evaluation.collect(read, {"misfit": 0})["misfit"].double().sum(1)

    def _sample_stats(self, count: int, seed: int, misfit: Tensor | None) -> Tensors:
        if self._dataset is None or self._summed_out or not self._has_density:
            return {}
        return {"log_weight": -self._terms(count, seed, False, training=False, misfit=misfit)[0]}

    @cached_property
    def _has_density(self) -> bool:
        """Whether the guide draws as many random numbers as the model has free values."""

        def freedom(support: Any, shape: torch.Size) -> int:
            if support.is_discrete:
                return 0
            return torch.Size(biject_to(support).inverse_shape(shape)).numel()

        drawn = sum(
            freedom(msg["fn"].support, msg["value"].shape)
            for msg in self._sites.values()
            if not (msg["is_observed"] or isinstance(unwrap(msg["fn"])[0], dist.Delta))
        )
        latents = self.dataset.description.latents.values()
        fitted = (site for site in latents if site.name in self._shapes)
        return drawn >= sum(freedom(site.support, site.typical.shape) for site in fitted)
