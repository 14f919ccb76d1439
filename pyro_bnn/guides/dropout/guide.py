"""Monte Carlo dropout."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from numbers import Real
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import biject_to

from ...distributions.tools import is_positive
from ...model.description import Description
from ...model.sites import Message, run, total_log_prob
from ..base import Guide
from ..factorised import key, starting_values
from .model import KEY, Dropped, Unmasked, independent_rows


class Dropout(Guide):
    """Point weights, with dropout left on in predictions (Gal and Ghahramani, 2016).

    It trains on the log likelihood under a mask for each row, plus the weights' log prior. A draw
    is the weights and the site `"dropout_key"`, which fixes one mask for all rows. The KL
    divergence from a point to the prior is not finite, so there is no free energy.

    The masks act inside the model, so under stock Pyro pass `guide.model` in its place.

    Args:
        model: The model to fit.
        p: By default the network's own dropout is used. With a probability, dropout goes before
            each trainable layer instead. A dict gives probabilities by the names of the layers'
            tensors or by glob patterns, and none to the rest.
        init_loc: Starting values, as a dict by site or as a module whose `named_parameters()` are
            the sites. By default a `BNN` starts at its network's weights.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        p: float | Mapping[str, float] | None = None,
        init_loc: Mapping[str, Tensor] | nn.Module | None = None,
    ) -> None:
        super().__init__(model)
        self.p = dict(p) if isinstance(p, Mapping) else p
        self._model = (Dropped(_undropped(model), _rates(p)),)
        self.init_loc = starting_values(init_loc)
        self._paired = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_paired": False})  # A copy may go to stock Pyro.

    def adapt(self, model: Callable[..., Any]) -> Callable[..., Any]:
        if _undropped(model) is not _undropped(self.model):
            self._model = (Dropped(_undropped(model), _rates(self.p)),)
        self._paired = True
        return self.model

    def prepare(self, description: Description, *, training: bool = True) -> None:
        if training:
            _require_fixed_prior_scales(description)
        super().prepare(description)

    def setup(self, description: Description) -> None:
        description.require_sites(self.init_loc)
        if KEY not in self.sites:
            raise ValueError("Dropout acts inside the model, so it cannot be part of another guide")
        for name in self.points:
            start = self.unconstrain(name, self.init_loc.get(name, self.sites[name].start))
            self.register_parameter(key("loc", name), nn.Parameter(start))
        self.init_loc = {}

    @property
    def points(self) -> list[str]:
        """The sites that have one value: all but the key."""
        return [name for name in self.sites if name != KEY]

    def loc(self, name: str) -> Tensor:
        """A site's value, in unconstrained space."""
        return getattr(self, key("loc", name))

    def draw(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        # The key is a point too, as it has no part in the loss and gives the guide no density.
        values = {KEY: torch.rand_like(self.sites[KEY].typical)}
        for name in self.points:
            value = biject_to(self.sites[name].support)(self.loc(name)).clone()
            values[name] = value if self._paired else value.as_subclass(Unmasked)
        return {
            name: self.sample_site(name, dist.Delta(value, event_dim=self.sites[name].event_dim))
            for name, value in values.items()
        }

    def start_at(self, values: Mapping[str, Tensor]) -> None:
        with torch.no_grad():
            for name in self.points:
                self.loc(name).copy_(self.unconstrain(name, values[name]))

    def training_context(self, drawn: Mapping[str, Message]) -> AbstractContextManager[Any]:
        return independent_rows()


def _require_fixed_prior_scales(description: Description) -> None:
    """The joint density of weights and their prior's scale peaks where all of them are zero."""
    values = description.typical
    scales = {
        name: values[name].clone().requires_grad_()
        for name, site in description.latents.items()
        if is_positive(site.support)
    }
    if not scales:
        return
    with torch.enable_grad():
        sites = run(description.model, description.sample, values | scales)
        terms = [total_log_prob(sites[name]) for name in values if name not in scales]
        total = sum(terms[1:], terms[0]) if terms else torch.zeros(())
    if not total.requires_grad:
        return
    gradients = torch.autograd.grad(total, list(scales.values()), allow_unused=True)
    for name, gradient in zip(scales, gradients, strict=True):
        if gradient is not None:
            raise ValueError(
                f"Dropout's weights are points, which would shrink to zero together with their "
                f"prior's latent scale {name!r}. Use a fixed scale, as priors.Normal() has"
            )


def _undropped(model: Callable[..., Any]) -> Callable[..., Any]:
    return model.__wrapped__ if isinstance(model, Dropped) else model


def _rates(p: Any) -> dict[str, float] | None:
    if p is None:
        return None
    rates = dict(p) if isinstance(p, Mapping) else {"*": p}
    valid = all(isinstance(rate, Real) and 0 <= float(rate) < 1 for rate in rates.values())
    if not (valid and any(rates.values()) and all(isinstance(name, str) for name in rates)):
        raise ValueError(
            "p must be a probability above 0 and below 1, or a dict from names and patterns to "
            f"probabilities below 1 that are not all 0, not {p!r}"
        )
    return {name: float(rate) for name, rate in rates.items()}
