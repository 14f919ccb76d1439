"""A mixture of two centred normal distributions."""

from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.utils import broadcast_all


class NormalScaleMixture(dist.TorchDistribution):
    """`weight · N(0, wide²) + (1 - weight) · N(0, narrow²)`, finite far into either tail."""

    arg_constraints: ClassVar[dict[str, Any]] = {
        "weight": constraints.unit_interval,
        "wide": constraints.positive,
        "narrow": constraints.positive,
    }
    support = constraints.real

    def __init__(
        self,
        weight: Tensor | float,
        wide: Tensor | float,
        narrow: Tensor | float,
        validate_args: bool | None = None,
    ) -> None:
        self.weight, self.wide, self.narrow = broadcast_all(weight, wide, narrow)
        super().__init__(self.weight.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return torch.zeros_like(self.wide)

    @property
    def variance(self) -> Tensor:
        return self.weight * self.wide**2 + (1 - self.weight) * self.narrow**2

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        with torch.no_grad():
            weight = self.weight.expand(self._extended_shape(torch.Size(sample_shape)))
            scale = torch.where(torch.rand_like(weight) < weight, self.wide, self.narrow)
            return scale * torch.randn_like(scale)

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.logaddexp(
            self.weight.log() + dist.Normal(self.mean, self.wide).log_prob(value),
            (-self.weight).log1p() + dist.Normal(self.mean, self.narrow).log_prob(value),
        )
