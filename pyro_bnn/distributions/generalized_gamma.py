"""The generalized gamma distribution, whole and truncated (Wei and Lau, 2023)."""

import math
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.utils import broadcast_all

from .special import gammainc, gammaincinv


class GeneralizedGamma(dist.TorchDistribution):
    """The density `2k β^λ / Γ(λ) · x^(2kλ - 1) · exp(-β x^(2k))` on `x > 0`.

    So `β x^(2k)` is Gamma(λ, 1). Draws are reparameterised in every parameter.

    Args:
        concentration: λ.
        exponent: k.
        rate: β.
    """

    arg_constraints: ClassVar[dict[str, Any]] = dict.fromkeys(
        ("concentration", "exponent", "rate"), constraints.positive
    )
    has_rsample = True

    def __init__(
        self,
        concentration: Tensor | float,
        exponent: Tensor | float,
        rate: Tensor | float,
        validate_args: bool | None = None,
    ) -> None:
        self.concentration, self.exponent, self.rate = broadcast_all(concentration, exponent, rate)
        super().__init__(self.rate.shape, validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.positive

    def expand(self, batch_shape: Any, _instance: Any = None) -> "GeneralizedGamma":
        parameters = (getattr(self, name).expand(batch_shape) for name in self.arg_constraints)
        return type(self)(*parameters, validate_args=self._validate_args)  # type: ignore[misc]

    @property
    def mean(self) -> Tensor:
        return self._moment(1)

    @property
    def variance(self) -> Tensor:
        return self._moment(2) - self._moment(1).square()

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        standard = dist.Gamma(self.concentration, 1.0, validate_args=False)
        return self._from_standard(standard.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        power = 2 * self.exponent * self.concentration - 1
        return torch.xlogy(power, value) - self._to_standard(value) - self._log_normaliser()

    def cdf(self, value: Tensor) -> Tensor:
        return gammainc(self.concentration, self._to_standard(value))

    def icdf(self, value: Tensor) -> Tensor:
        return self._from_standard(gammaincinv(self.concentration, value))

    def entropy(self) -> Tensor:
        mean, mean_log = self._standard_means()
        power = self.concentration - 1 / (2 * self.exponent)
        return self._log_normaliser() + mean - power * (mean_log - self.rate.log())

    def _to_standard(self, value: Tensor) -> Tensor:
        return self.rate * value ** (2 * self.exponent)

    def _from_standard(self, standard: Tensor) -> Tensor:
        value = ((standard.log() - self.rate.log()) / (2 * self.exponent)).exp()
        return value.clamp(min=torch.finfo(value.dtype).tiny)

    def _log_mass(self, concentration: Tensor) -> Tensor:
        """The log of the integral of `t^(concentration - 1) exp(-t)` over the standard range."""
        return concentration.lgamma()

    def _log_normaliser(self) -> Tensor:
        scale = self.concentration * self.rate.log() + self.exponent.log() + math.log(2)
        return self._log_mass(self.concentration) - scale

    def _moment(self, order: int) -> Tensor:
        power = order / (2 * self.exponent)
        ratio = self._log_mass(self.concentration + power) - self._log_mass(self.concentration)
        return (ratio - power * self.rate.log()).exp()

    def _standard_means(self) -> tuple[Tensor, Tensor]:
        """The means of `β x^(2k)` and of its log."""
        return self.concentration, self.concentration.digamma()


class TruncatedGeneralizedGamma(GeneralizedGamma):
    """`GeneralizedGamma` on `0 < x ≤ high`.

    It is the best mean-field factor once a model's singularities are resolved.
    """

    arg_constraints: ClassVar[dict[str, Any]] = GeneralizedGamma.arg_constraints | {
        "high": constraints.positive
    }

    def __init__(
        self,
        concentration: Tensor | float,
        exponent: Tensor | float,
        rate: Tensor | float,
        high: Tensor | float = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        concentration, exponent, rate, self.high = broadcast_all(
            concentration, exponent, rate, high
        )
        super().__init__(concentration, exponent, rate, validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.interval(0.0, self.high)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        uniform = torch.rand_like(self.rate.expand(self._extended_shape(torch.Size(sample_shape))))
        return self.icdf(uniform.clamp(min=torch.finfo(uniform.dtype).eps / 4))

    def cdf(self, value: Tensor) -> Tensor:
        below = self._below(self.concentration, torch.minimum(value, self.high))
        return (below / self._below(self.concentration, self.high)).to(self.rate.dtype)

    def icdf(self, value: Tensor) -> Tensor:
        level = value * self._below(self.concentration, self.high)
        inside = self._from_standard(gammaincinv(self.concentration.double(), level))
        return torch.minimum(inside.to(self.rate.dtype), self.high)

    def _below(self, concentration: Tensor, value: Tensor) -> Tensor:
        """In float64, since a tight truncation leaves a mass that float32 cannot hold."""
        return gammainc(concentration.double(), self._to_standard(value).double())

    def _log_mass(self, concentration: Tensor) -> Tensor:
        kept = self._below(concentration, self.high).log()
        return concentration.lgamma() + kept.to(concentration.dtype)

    def _standard_means(self) -> tuple[Tensor, Tensor]:
        # The mean log is the slope of the log mass, here by a central difference in float64.
        shape = self.concentration.double()
        step = 1e-4 * shape
        mean = (self._log_mass(shape + 1) - self._log_mass(shape)).exp()
        mean_log = (self._log_mass(shape + step) - self._log_mass(shape - step)) / (2 * step)
        return mean.to(self.rate.dtype), mean_log.to(self.rate.dtype)
