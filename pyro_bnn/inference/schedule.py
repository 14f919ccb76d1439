"""The learning rate over a fit, and when the fit ends."""

from dataclasses import dataclass

import numpy as np

WARMUP = 20
MAX_SEARCH = 25_000
NEAR = 0.25
"""A refit is near its optimum if its loss is within this many nats a row of the earlier fit's."""
_REFIT_RATE = 0.25
_REFIT_SHARE = 5


def default_lr(size: int) -> float:
    """Adam moves every parameter by about the rate, so a whole step's length grows as the root."""
    return float(np.clip(size**-0.5, 1e-3, 2e-2))


def shortest_search(work: int | None) -> int:
    """Steps of little `work`, in rows times weights, cost microseconds, and more of them quieten
    the noise in the result. None stands for steps that pass through Python."""
    return 1000 if work is None else int(np.clip(4e8 // work, 1000, 10_000))


@dataclass
class Schedule:
    """A search at a constant rate, then as many steps again along a cosine down to zero.

    With `steps` given, the search is the first half. Otherwise it ends when the last quarter of it
    has gained less than `tolerance` on the quarter before.

    A refit begins at a gentle rate, which keeps what the earlier fit has found, and may end its
    search much sooner. If its loss is not `near`, or goes on falling, it becomes an ordinary fit.
    """

    steps: int | None
    tolerance: float
    tempering: int = 0
    """The first steps, over which the likelihood's weight rises from `coldest` to one."""
    coldest: float = 1.0
    haste: float = 1.0
    converged: bool | None = None
    search_end: int | None = None
    near: float | None = None
    """For a refit, the highest loss that counts as near the optimum."""
    refit_end: int | None = None
    """The step at which a refit became an ordinary fit."""

    def __post_init__(self) -> None:
        if self.steps is not None:
            self.search_end = self.steps // 2
            self.tempering = min(self.tempering, self.search_end // 2)

    def likelihood_weights(self, start: int, count: int) -> np.ndarray:
        left = np.maximum(self.tempering - np.arange(start, start + count), 0)
        return self.coldest ** (left / max(self.tempering, 1))

    def factors(self, start: int, count: int) -> np.ndarray:
        """What the learning rate is multiplied by, from step `start` on."""
        step = np.arange(start, start + count)
        warmup = WARMUP if self.steps is None else min(WARMUP, self.steps // 10 + 1)
        factors = np.minimum((step + 1) / warmup, 1.0)
        if self.near is not None:
            factors *= np.where(step < (self.refit_end or np.inf), _REFIT_RATE, 1.0)
        if self.steps is None or self.search_end is None:
            return factors
        cooled = np.maximum(step - self.search_end, 0) / (self.steps - self.search_end)
        return factors * (1 + np.cos(np.pi * cooled)) / 2

    def next_review(self, step: int) -> int:
        """The next step at which to validate, call back and look at the loss."""
        if self.steps is None:
            return step + max(100, step // 10)
        return min(self.steps, step + max(1, self.steps // 25))

    def review(self, losses: np.ndarray, *, shortest: int, overfitting: bool) -> None:
        """End the search if `losses`, one for each step so far, have levelled off."""
        step = len(losses)
        if self.steps is not None:
            return
        quarter = step // 4
        before, last = losses[-2 * quarter : -quarter], losses[-quarter:]
        gain = before.mean() - last.mean()
        if self.near is not None and self.refit_end is None:
            if step >= shortest or last.mean() - 2 * last.std() / quarter**0.5 > self.near:
                self.refit_end = step
            # It must gain as little at each step as an ordinary search that ends.
            elif step >= shortest // _REFIT_SHARE and gain < self.tolerance * step / shortest:
                self._cool(step, converged=True)
        elif step >= max(shortest + (self.refit_end or 0), 2 * self.tempering):
            # A flow goes on gaining a little for ever, so a long search must earn its steps.
            wanted = self.tolerance * max(1, (self.haste * step / 8000) ** 2)
            levelled = bool(gain < wanted) or overfitting
            if levelled or step >= MAX_SEARCH:
                self._cool(step, converged=levelled)

    def _cool(self, step: int, *, converged: bool) -> None:
        self.converged, self.search_end, self.steps = converged, step, 2 * step
