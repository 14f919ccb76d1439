"""A number with its error."""

import math
from typing import Any, NamedTuple


class Estimate(NamedTuple):
    """A Monte Carlo estimate. `is_bound` says that it estimates an upper bound on the quantity."""

    value: float
    stderr: float
    is_bound: bool = False

    @classmethod
    def of_mean(cls, samples: Any, *, is_bound: bool = False) -> "Estimate":
        """The mean of a vector of independent samples."""
        count, mean = len(samples), float(samples.mean())
        squares = float(((samples - mean) ** 2).sum())
        stderr = math.sqrt(squares / (count - 1) / count) if count > 1 else math.nan
        return cls(mean, stderr, is_bound)

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        return f"{self.value:.6g} ± {self.stderr:.2g}" + (" (upper bound)" if self.is_bound else "")
