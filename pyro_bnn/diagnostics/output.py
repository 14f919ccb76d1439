"""One observed site's predictions beside its targets, as arrays."""

from dataclasses import dataclass, field

import numpy as np

from .blank import Blank


@dataclass(frozen=True)
class Output:
    """Each array is shaped (row, element); `mean` and `spread` of many classes add a class axis."""

    mean: np.ndarray
    spread: np.ndarray
    """The standard deviation of the mean between draws."""
    target: np.ndarray
    """NaN where it is masked."""
    pit: np.ndarray
    """The predictive probability below the target; empty for classes."""
    is_classes: bool
    effective_draws: float
    confidence: np.ndarray = field(default_factory=lambda: np.empty(0))
    """For classes, the probability of the likeliest one."""

    @property
    def class_count(self) -> int:
        return self.mean.shape[2] if self.mean.ndim == 3 else 2

    @property
    def scored(self) -> np.ndarray:
        return ~np.isnan(self.target)

    def require_scored(self) -> np.ndarray:
        if not self.scored.any():
            raise Blank("every target is masked")
        return self.scored

    @property
    def correct(self) -> np.ndarray:
        """Whether the likeliest class is the target."""
        return (self.mean.argmax(-1) if self.mean.ndim == 3 else self.mean > 0.5) == self.target

    @property
    def forecasts(self) -> tuple[np.ndarray, np.ndarray]:
        """A probability and whether its event came: the likeliest class, or a Bernoulli's 1."""
        if self.mean.ndim == 3:
            return self.confidence, self.correct
        return self.mean, self.target == 1
