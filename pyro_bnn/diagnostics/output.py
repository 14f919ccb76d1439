"""One observed site's predictions beside its targets, as arrays."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Output:
    """Each array is shaped (row, element); `mean` and `spread` of many classes add a class axis."""

    mean: np.ndarray
    spread: np.ndarray
    """The standard deviation of the mean between draws."""
    target: np.ndarray
    """NaN where it is masked."""
    pit: np.ndarray
    """The predictive probability below the target; of no use for classes."""
    is_classes: bool
    effective_draws: float

    @property
    def scored(self) -> np.ndarray:
        return ~np.isnan(self.target)

    @property
    def correct(self) -> np.ndarray:
        """Whether the likeliest class is the target."""
        return (self.mean.argmax(-1) if self.mean.ndim == 3 else self.mean > 0.5) == self.target

    @property
    def forecasts(self) -> tuple[np.ndarray, np.ndarray]:
        """A probability and whether its event came: the likeliest class, or a Bernoulli's 1."""
        if self.mean.ndim == 3:
            return self.mean.max(-1), self.correct
        return self.mean, self.target == 1
