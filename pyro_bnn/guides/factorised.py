"""The base for guides that draw each unconstrained value from a normal distribution of its own."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ..distributions.tools import is_positive, is_real
from ..model.description import Description
from ..model.sites import Message
from ..runtime import require_positive
from .base import Guide
from .local import LocalReparameterisation, local_sites

# Below this fan-in, drawing a number for each row and unit costs more than the layer itself.
LOCAL_FAN_IN = 32


class Factorised(Guide):
    """It keeps a mean and a scale for each value. `MeanField` describes the options."""

    start_narrowing = 1
    """What the default `init_scale` is divided by."""

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        init_scale: float | None = None,
        init_loc: Mapping[str, Tensor] | nn.Module | None = None,
        local_reparameterisation: bool | None = None,
    ) -> None:
        super().__init__(model)
        if init_scale is not None:
            require_positive("init_scale", init_scale)
        self.init_scale = init_scale
        self.init_loc = starting_values(init_loc)
        self.local_reparameterisation = local_reparameterisation
        self.local_sites: tuple[str, ...] = ()
        """The sites that are locally reparameterised."""

    def setup(self, description: Description) -> None:
        description.require_sites(self.init_loc)
        for name, site in self.sites.items():
            loc = self.unconstrain(name, self.init_loc.get(name, site.start))
            size = float(loc.square().mean().sqrt()) or 0.2
            scale = self.init_scale or max(min(size / 20, 0.05) / self.start_narrowing, 1e-4)
            log_scale = torch.full_like(loc, math.log(scale))
            self.register_parameter(key("loc", name), nn.Parameter(loc))
            self.register_parameter(key("log_scale", name), nn.Parameter(log_scale))
        self.init_loc = {}

    def prepare(self, description: Description) -> None:
        super().prepare(description)
        if self.local_reparameterisation is not False:
            fan_in = 1 if self.local_reparameterisation else LOCAL_FAN_IN
            self.local_sites = local_sites(description, fan_in)

    def loc(self, name: str) -> Tensor:
        """The mean of a site's normal factor, in unconstrained space."""
        return getattr(self, key("loc", name))

    def scale(self, name: str) -> Tensor:
        """The standard deviation of a site's normal factor, in unconstrained space."""
        return getattr(self, key("log_scale", name)).exp()

    def draw_normal(self, name: str, loc: Tensor, scale: Tensor) -> Tensor:
        """Sample a site whose unconstrained value is normal."""
        support = self.sites[name].support
        # Named distributions, where there are any, let the KL divergence take its closed form.
        if is_real(support):
            return self.sample_site(name, dist.Normal(loc, scale))
        if is_positive(support):
            return self.sample_site(name, dist.LogNormal(loc, scale))
        normal = dist.Normal(loc, scale).to_event(self.loc(name).dim())
        return self.emit(name, self.sample_auxiliary(name, normal))

    def start_at(self, values: Mapping[str, Tensor]) -> None:
        with torch.no_grad():
            for name in self.sites:
                self.loc(name).copy_(self.unconstrain(name, values[name]))

    def training_context(self, drawn: Mapping[str, Message]) -> AbstractContextManager[Any]:
        if not self.local_sites:
            return super().training_context(drawn)
        return LocalReparameterisation([drawn[name] for name in self.local_sites])


def starting_values(init_loc: Mapping[str, Tensor] | nn.Module | None) -> dict[str, Tensor]:
    """Copies of the values by site, or of a module's trainable tensors."""
    if isinstance(init_loc, nn.Module):
        init_loc = {n: p for n, p in init_loc.named_parameters() if p.requires_grad}
    return {n: torch.as_tensor(v).detach().clone() for n, v in (init_loc or {}).items()}


def key(kind: str, site: str) -> str:
    """The name of a site's parameter, in which torch forbids dots."""
    return f"{kind}:{site.replace('.', '/')}"
