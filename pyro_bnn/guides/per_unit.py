"""Normal weights that are correlated within each unit."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ..distributions.tools import is_real
from ..model.description import Description
from .factorised import Factorised, key
from .layers import Layer, find_layers

# Saved files rest on these.
MAX_FAN_IN = 64
MAX_PAIRS = 2**21
"""Of one layer."""


class PerUnit(Factorised):
    """A multivariate normal distribution over each unit's incoming weights and bias.

    Correlated inputs make these weights trade off against each other. A mean-field guide can only
    answer that by shrinking their spread, which costs so much that it switches units off. This one
    follows the trade-off, at a cost that grows with the number of units and not with its square.

    Layers with over 64 inputs to a unit, and sites that are in no layer, stay mean-field. The
    options are those of `MeanField`, but `init_scale` defaults to a seventh of its value there.
    """

    start_narrowing = 7
    haste = 6.0  # It goes on switching off spare units, long after its predictions have settled.

    def setup(self, description: Description) -> None:
        super().setup(description)
        real = [name for name, site in self.sites.items() if is_real(site.support)]
        self.blocks: dict[str, Layer] = {}
        """The layer of each site that is drawn unit by unit."""
        for layer in find_layers(description, real)[0].values():
            loc = layer.join({name: self.loc(name) for name in layer.sites})
            units, size = loc.shape
            if 1 < size <= MAX_FAN_IN + 1 and units * size**2 <= MAX_PAIRS:
                self.blocks |= dict.fromkeys(layer.sites, layer)
                mixing, gain = loc.new_zeros(units, size, size), loc.new_full((), size**-0.5)
                self.register_parameter(key("mixing", layer.weight), nn.Parameter(mixing))
                # As in `FullCovariance`, it keeps Adam's noise in the correlations small.
                self.register_parameter(key("log_gain", layer.weight), nn.Parameter(gain.log()))

    def prepare(self, description: Description) -> None:
        super().prepare(description)
        self.local_sites = tuple(name for name in self.local_sites if name not in self.blocks)

    def draw(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        values: dict[str, Tensor] = {}
        for name in self.sites:
            if name not in self.blocks:
                values[name] = self.draw_normal(name, self.loc(name), self.scale(name))
            elif name not in values:
                values |= self._draw_layer(self.blocks[name])
        return values

    def _draw_layer(self, layer: Layer) -> dict[str, Tensor]:
        mixing, log_gain = (
            getattr(self, key(kind, layer.weight)) for kind in ("mixing", "log_gain")
        )
        standard = dist.Normal(torch.zeros_like(mixing[:, 0]), 1.0).to_event(2)
        noise = self.sample_auxiliary(f"{layer.weight}_noise", standard)
        # Its triangle has ones on the diagonal, so the mixing leaves the density alone.
        mixed = noise + (mixing.tril(-1) * noise[..., None, :]).sum(-1) * log_gain.exp()
        values = {}
        for name, part in layer.part(mixed, {n: self.loc(n) for n in layer.sites}).items():
            site, scale = self.sites[name], self.scale(name)
            log_density = -scale.log().reshape(*scale.shape[: scale.dim() - site.event_dim], -1)
            point = dist.Delta(self.loc(name) + scale * part, log_density.sum(-1), site.event_dim)
            values[name] = self.sample_site(name, point)
        return values
