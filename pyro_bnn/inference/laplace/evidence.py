"""Laplace's estimate of the marginal likelihood, and the prior and noise that maximise it.

With curvature `h` along each eigenvector, prior precision `τ` and `d` the weights' distance from
the prior's mean, it is `log p(D | w) - τ d² / 2 - Σ log(1 + h / τ) / 2` (MacKay, 1992).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_LOG_RANGE = 25.0
# The evidence raises the noise for each direction that the weights could have fitted. Diagonal and
# Kronecker curvatures count far too many, enough to raise it tenfold; its variance may only double.
_MAX_LOG_INFLATION = math.log(2) / 2


class Noise(NamedTuple):
    """A Gaussian likelihood's scale, which is to be multiplied by some ratio."""

    squares: float
    """The sum of the squared residuals, in units of the present scale."""
    elements: float
    log_prior: Callable[[float], float]
    """Of the log of the ratio."""

    def log_likelihood(self, log_ratio: float) -> float:
        """Less that at the present scale."""
        return -self.elements * log_ratio - self.squares * math.expm1(-2 * log_ratio) / 2

    def mode(self) -> float:
        """The log of the best ratio if the weights were certain."""
        from scipy.optimize import minimize_scalar

        middle = math.log(max(self.squares / self.elements, 1e-12)) / 2
        return minimize_scalar(
            lambda point: -self.log_likelihood(point) - self.log_prior(point),
            bounds=(middle - 10, middle + 10),
            method="bounded",
        ).x


@dataclass(frozen=True)
class Evidence:
    log_likelihood: float
    curvature: Tensor
    distance: float
    """Squared."""
    noise: Noise | None

    def __call__(self, log_precision: float, log_ratio: float) -> float:
        return self._with_gradient(log_precision, log_ratio)[0]

    def maximise(self, precision: float | None) -> tuple[float, float]:
        """The logs of the best prior precision, unless it is given, and of the noise's ratio."""
        from scipy.optimize import minimize

        noise, start = self.noise, [math.log(precision or 1.0), 0.0]
        if precision is not None and noise is None:
            return start[0], start[1]
        reach = _LOG_RANGE if precision is None else 0.0
        bounds = [(start[0] - reach, start[0] + reach), (0.0, 0.0)]
        if noise is not None:
            start[1] = noise.mode()
            bounds[1] = start[1], start[1] + _MAX_LOG_INFLATION

        def loss(point: list[float]) -> tuple[float, list[float]]:
            value, by_precision, by_ratio = self._with_gradient(*point)
            if noise is not None:
                value += noise.log_prior(point[1])
                by_ratio += (
                    noise.log_prior(point[1] + 0.01) - noise.log_prior(point[1] - 0.01)
                ) * 50
            return -value, [-by_precision, -by_ratio]

        found = minimize(loss, start, jac=True, bounds=bounds, options={"ftol": 1e-12}).x
        return float(found[0]), float(found[1])

    def _with_gradient(self, log_precision: float, log_ratio: float) -> tuple[float, float, float]:
        ratios = self.curvature * math.exp(-log_precision - 2 * log_ratio)
        determined = float((ratios / (1 + ratios)).sum())  # The effective number of weights.
        penalty = math.exp(log_precision) * self.distance
        value = self.log_likelihood - (penalty + float(torch.log1p(ratios).sum())) / 2
        by_ratio = 0.0
        if self.noise is not None:
            squares = self.noise.squares * math.exp(-2 * log_ratio)
            value += self.noise.log_likelihood(log_ratio)
            by_ratio = squares + determined - self.noise.elements
        return value, (determined - penalty) / 2, by_ratio
