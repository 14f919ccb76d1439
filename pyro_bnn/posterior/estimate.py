"""A number with its error."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..runtime import require_count, resolve_seed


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

    @classmethod
    def of_divergence(cls, log_ratios: Any) -> "Estimate":
        """KL(p, q), from `log p - log q` at independent draws of p.

        `q / p - 1` has mean zero if q lies within p's support, and adding it cancels the noise to
        first order. It is left out where the draws deny that mean, or where it does not help.
        """
        log_ratios = np.asarray(log_ratios, float)
        with np.errstate(all="ignore"):
            control = np.expm1(-log_ratios)
            plain, zero, controlled = map(cls.of_mean, (log_ratios, control, log_ratios + control))
        helps = controlled.stderr < plain.stderr / 2
        return controlled if helps and abs(zero.value) < 4 * zero.stderr else plain

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        return format_estimate(self.value, self.stderr) + " (upper bound)" * self.is_bound


def format_estimate(value: float, stderr: float) -> str:
    """The value to the decimal place of its error's second digit, and at most seven digits."""
    if not (math.isfinite(value) and 0 < stderr < math.inf):
        return f"{value:.4g}"
    size = max(abs(value), stderr)
    if not 1e-4 <= size < 1e7:
        return f"{value:.3g} ± {stderr:.2g}"
    places = max(0, min(1 - math.floor(math.log10(stderr)), 6 - math.floor(math.log10(size))))
    return f"{value:z.{places}f} ± {stderr:.{places}f}"


@dataclass
class Estimates:
    """Those that a posterior has computed, by their name, number of draws and seed."""

    known: dict[tuple[str, int | None, int], Estimate] = field(default_factory=dict)

    def most_precise(self, name: str) -> Estimate | None:
        found = (estimate for key, estimate in self.known.items() if key[0] == name)
        return min(found, key=lambda each: np.nan_to_num(each.stderr, nan=np.inf), default=None)

    def get(
        self,
        name: str,
        draws: int | None,
        seed: int | None,
        compute: Callable[[int | None, int], Estimate],
    ) -> Estimate:
        """Without a seed, the first that was computed with any."""
        draws = None if draws is None else require_count("draws", draws)
        if seed is None:
            seed = next((key[2] for key in list(self.known) if key[:2] == (name, draws)), None)
        key = name, draws, resolve_seed(seed)
        if key not in self.known:
            self.known[key] = compute(*key[1:])
        return self.known[key]
