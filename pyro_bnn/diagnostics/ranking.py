"""Which fits of a comparison are ahead, and which differences lie within their errors."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import bdtr, stdtrit

from ..posterior.estimate import Estimate
from .fit import Fit
from .scores import INTERVAL
from .study import Study

LEVEL = 0.05
"""The chance that noise alone breaks some tie in one ranking, or fails some fit's coverage."""


class Ranking(NamedTuple):
    leaders: list[Fit]
    """The best, and then those that tie with it."""
    behind: dict[Fit, Estimate]
    """How much worse each of the others is."""
    errors: float
    """How many standard errors a difference needs."""


def rank(
    losses: Mapping[Fit, float], error: Callable[[Fit, Fit], float], freedom: float = math.inf
) -> Ranking:
    """The best is picked after the fact, so the level is shared between all pairs (Bonferroni)."""
    best, *others = sorted(losses, key=losses.__getitem__)
    errors = float(stdtrit(freedom, 1 - LEVEL / 2 / max(math.comb(len(losses), 2), 1)))
    gaps = {fit: Estimate(losses[fit] - losses[best], error(fit, best)) for fit in others}
    behind = {fit: gap for fit, gap in gaps.items() if gap.value > errors * gap.stderr}
    return Ranking([best, *(fit for fit in others if fit not in behind)], behind, errors)


@dataclass(frozen=True)
class Standings:
    """A fit that has not converged takes part in no ranking."""

    study: Study
    table: pd.DataFrame

    @cached_property
    def leaders(self) -> dict[str, list[Fit]]:
        """For each ranked column in which some fit is behind, the best and its ties."""
        rankings = {
            self.row_losses[0]: self.held_out,
            self.energy_column: self.by_energy,
            **{name: self._rank(name, self.candidates) for name in self._named("distance")},
        }
        return {name: found.leaders for name, found in rankings.items() if found and found.behind}

    @cached_property
    def sound(self) -> list[Fit]:
        fits = self.study.fits
        return [fit for fit in fits if fit.diagnostics.converged is not False]

    @cached_property
    def candidates(self) -> list[Fit]:
        return [fit for fit in self.sound if fit is not self.study.reference and not fit.is_prior]

    def _named(self, column: str) -> list[str]:
        """The column, or its twin for each site."""
        names = self.table.columns
        return [n for n in names if n == column or (n.startswith(f"{column}[") and n[-1] == "]")]

    def estimate(self, column: str, fit: Fit) -> Estimate:
        return Estimate(*self.table.loc[fit.name, [column, f"{column}_se"]])

    def having(self, column: str, fits: Sequence[Fit]) -> dict[Fit, Estimate]:
        found = {fit: self.estimate(column, fit) for fit in fits}
        return {fit: each for fit, each in found.items() if np.isfinite(each[:2]).all()}

    def _rank(self, column: str, fits: Sequence[Fit]) -> Ranking | None:
        return _rank_independent(self.having(column, fits))

    @cached_property
    def row_losses(self) -> tuple[str, dict[Fit, np.ndarray]]:
        """The more precise column of held-out error, and the term of each test row in it."""
        fits = self.having("test_log_density", self.sound)
        if fits and "generalisation_error" in self.table:
            ratios = {fit: self.study.true_test_log_prob - fit.test_log_prob for fit in fits}
            with np.errstate(all="ignore"):
                controlled = {fit: each + np.expm1(-each) for fit, each in ratios.items()}
            errors = self.table["generalisation_error"]
            if all(math.isclose(each.mean(), errors[fit.name]) for fit, each in controlled.items()):
                return "generalisation_error", controlled
        return "test_log_density", {fit: -fit.test_log_prob for fit in fits}

    @cached_property
    def held_out(self) -> Ranking | None:
        """Paired by row, since a hard row is hard for every fit."""
        _, losses = self.row_losses
        if not losses:
            return None

        def error(fit: Fit, best: Fit) -> float:
            paired = Estimate.of_mean(losses[fit] - losses[best])
            return math.hypot(paired.stderr, fit.test_noise, best.test_noise)

        rows = len(next(iter(losses.values())))
        return rank({fit: each.mean() for fit, each in losses.items()}, error, rows - 1)

    def distances(self, fits: Sequence[Fit]) -> dict[Fit, Estimate]:
        """With several observed sites, the largest."""
        found = [self.having(column, fits) for column in self._named("distance")]
        known = [each for each in found if each]
        complete = [fit for fit in fits if known and all(fit in each for each in known)]
        return {fit: max(each[fit] for each in known) for fit in complete}

    def by_distance(self, fits: Sequence[Fit]) -> Ranking | None:
        return _rank_independent(self.distances(fits))

    def distance_end(self, fit: Fit, side: int) -> float:
        """Two standard errors to one side; NaN where there is no distance."""
        found = self.distances([fit]).get(fit)
        return math.nan if found is None else found.value + 2 * side * found.stderr

    @cached_property
    def energy_column(self) -> str:
        has_gaps = self.having("variational_gap", self.candidates)
        return "variational_gap" if has_gaps else "free_energy"

    @cached_property
    def by_energy(self) -> Ranking | None:
        """By the free energies, since the gaps share the error of the true one."""
        bounds = [fit for fit in self.sound if not fit.is_nuts]
        return self._rank("free_energy", list(self.having(self.energy_column, bounds)))

    @cached_property
    def coverages(self) -> dict[tuple[str, Fit], int]:
        """-1 where intervals are too narrow, 1 where too wide, and 0 where that is not shown."""
        fits = [fit for fit in self.sound if not fit.is_prior]
        found = {
            (column, fit): estimate
            for column in self._named("coverage")
            for fit, estimate in self.having(column, fits).items()
        }
        return {
            (column, fit): _miscoverage(estimate, len(fit.test_log_prob), LEVEL / len(found))
            for (column, fit), estimate in found.items()
        }


def _rank_independent(found: Mapping[Fit, Estimate]) -> Ranking | None:
    if not found:
        return None
    losses = {fit: each.value for fit, each in found.items()}
    return rank(losses, lambda *pair: math.hypot(*(found[fit].stderr for fit in pair)))


def _miscoverage(share: Estimate, rows: int, level: float) -> int:
    """An exact binomial test, on as many independent targets as the standard error implies."""
    count = rows
    if share.stderr > 0:
        count = max(rows, round(share.value * (1 - share.value) / share.stderr**2) + 1)
    inside = round(share.value * count)
    if bdtr(inside, count, INTERVAL) < level / 2:
        return -1
    return int(bdtr(count - inside, count, 1 - INTERVAL) < level / 2)
