"""A base for guides over one flat vector of all unconstrained latent values."""

from collections.abc import Mapping

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ..model.description import Description
from .base import Guide


class FlatGuide(Guide):
    """It keeps the vector's location, `loc`, and hands a drawn vector out to the sites."""

    def setup(self, description: Description) -> None:
        starts = {name: self.unconstrain(name, site.start) for name, site in self.sites.items()}
        self.shapes = {name: start.shape for name, start in starts.items()}
        self.loc = nn.Parameter(torch.cat([start.reshape(-1) for start in starts.values()]))

    def start_at(self, values: Mapping[str, Tensor]) -> None:
        parts = [self.unconstrain(name, values[name]).reshape(-1) for name in self.sites]
        with torch.no_grad():
            self.loc.copy_(torch.cat(parts))

    def emit_flat(self, flat: Tensor, log_density: Tensor) -> dict[str, Tensor]:
        """Give every site its part of `flat`. `log_density` adds to that of the auxiliary draws."""
        point = dist.Delta(flat, log_density, event_dim=1)
        flat = self.sample_auxiliary("flat", point)
        parts = flat.split([shape.numel() for shape in self.shapes.values()], -1)
        return {
            name: self.emit(name, part.reshape(flat.shape[:-1] + shape))
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }
