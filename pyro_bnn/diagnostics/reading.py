"""What a comparison's table says in plain words, and no more than its errors allow."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import bdtr, stdtrit

from ..posterior.estimate import Estimate, format_estimate
from .fit import Fit
from .loo import MAX_PARETO_K
from .scores import INTERVAL
from .study import Study

LEVEL = 0.05
"""The chance that noise alone breaks some tie in one ranking, or fails some fit's coverage."""
CLOSE = 0.3
"""A distance from the reference that hardly changes a prediction or its interval."""
FEW_ROWS = 50
_EXACT = "passed its convergence checks, so it is taken for the exact posterior"

Words = list[str | Fit]
"""Text, with the fits that it names left as they are, so that a page can colour them."""


class Finding(NamedTuple):
    topic: str
    words: Words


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
class Reading:
    """A fit that has not converged is warned of, and takes part in no ranking."""

    study: Study
    table: pd.DataFrame

    @cached_property
    def verdict(self) -> Words:
        """Which fit to trust."""
        sound, reference = self._sound, self.study.reference
        if not sound:
            return ["No fit has converged, so trust none of these figures yet."]
        if reference not in sound or not self._candidates:
            return self._verdict_without_reference() + self._unconverged_but_better()
        assert reference is not None
        opening = _say("{} {}. ", reference, _EXACT if reference.is_nuts else "is the reference")
        ranking = self._by_distance(self._candidates)
        if ranking is None:
            return opening + self._verdict_without_reference()
        close = [fit for fit in self._candidates if self._distance_end(fit, 1) < CLOSE]
        if close:
            words = _say("{} can stand in for it on rows like these.", close)
        elif all(self._distance_end(fit, -1) > CLOSE for fit in self._candidates):
            words = _say(
                "No other fit reproduces its predictions and their uncertainty, so use it if you "
                "can afford it. Nearest to it: {}.",
                ranking.leaders,
            )
        else:
            words = _say(
                "No other fit is shown to be close enough to stand in for it. Nearest to it: {}.",
                ranking.leaders,
            )
        if self._held_out and reference in self._held_out.behind:
            words += _say(
                " On this one data set, though, {} predicts better.", self._held_out.leaders[0]
            )
        elif self._held_out and not self._held_out.behind:
            words += [" For prediction alone, the test rows show no difference between the fits."]
        return opening + words

    @cached_property
    def findings(self) -> list[Finding]:
        found = {
            "Held-out prediction": self._prediction(),
            "Distance from the reference": self._closeness(),
            "Free energy": self._energy(),
            "Intervals": self._intervals(),
        }
        return [Finding(topic, words) for topic, words in found.items() if words]

    @cached_property
    def warnings(self) -> list[Words]:
        return list(self._warnings())

    @cached_property
    def leaders(self) -> dict[str, list[Fit]]:
        """For each ranked column in which some fit is behind, the best and its ties."""
        rankings = {
            self._row_losses[0]: self._held_out,
            self._energy_column: self._by_energy,
            **{name: self._rank(name, self._candidates) for name in self._named("distance")},
        }
        return {name: found.leaders for name, found in rankings.items() if found and found.behind}

    @cached_property
    def _sound(self) -> list[Fit]:
        fits = self.study.fits
        return [fit for fit in fits if fit.diagnostics.converged is not False]

    @cached_property
    def _candidates(self) -> list[Fit]:
        return [fit for fit in self._sound if fit is not self.study.reference and not fit.is_prior]

    def _named(self, column: str) -> list[str]:
        """The column, or its twin for each site."""
        names = self.table.columns
        return [n for n in names if n == column or (n.startswith(f"{column}[") and n[-1] == "]")]

    def _estimate(self, column: str, fit: Fit) -> Estimate:
        return Estimate(*self.table.loc[fit.name, [column, f"{column}_se"]])

    def _having(self, column: str, fits: Sequence[Fit]) -> dict[Fit, Estimate]:
        found = {fit: self._estimate(column, fit) for fit in fits}
        return {fit: each for fit, each in found.items() if np.isfinite(each[:2]).all()}

    def _rank(self, column: str, fits: Sequence[Fit]) -> Ranking | None:
        return _rank_independent(self._having(column, fits))

    @cached_property
    def _row_losses(self) -> tuple[str, dict[Fit, np.ndarray]]:
        """The more precise column of held-out error, and the term of each test row in it."""
        fits = self._having("test_log_density", self._sound)
        if fits and "generalisation_error" in self.table:
            ratios = {fit: self.study.true_test_log_prob - fit.test_log_prob for fit in fits}
            with np.errstate(all="ignore"):
                controlled = {fit: each + np.expm1(-each) for fit, each in ratios.items()}
            errors = self.table["generalisation_error"]
            if all(math.isclose(each.mean(), errors[fit.name]) for fit, each in controlled.items()):
                return "generalisation_error", controlled
        return "test_log_density", {fit: -fit.test_log_prob for fit in fits}

    @cached_property
    def _held_out(self) -> Ranking | None:
        """Paired by row, since a hard row is hard for every fit."""
        _, losses = self._row_losses
        if not losses:
            return None

        def error(fit: Fit, best: Fit) -> float:
            paired = Estimate.of_mean(losses[fit] - losses[best])
            return math.hypot(paired.stderr, fit.test_noise, best.test_noise)

        rows = len(next(iter(losses.values())))
        return rank({fit: each.mean() for fit, each in losses.items()}, error, rows - 1)

    def _distances(self, fits: Sequence[Fit]) -> dict[Fit, Estimate]:
        """With several observed sites, the largest."""
        found = [self._having(column, fits) for column in self._named("distance")]
        known = [each for each in found if each]
        complete = [fit for fit in fits if known and all(fit in each for each in known)]
        return {fit: max(each[fit] for each in known) for fit in complete}

    def _by_distance(self, fits: Sequence[Fit]) -> Ranking | None:
        return _rank_independent(self._distances(fits))

    def _distance_end(self, fit: Fit, side: int) -> float:
        """Two standard errors to one side; NaN where there is no distance."""
        found = self._distances([fit]).get(fit)
        return math.nan if found is None else found.value + 2 * side * found.stderr

    @cached_property
    def _energy_column(self) -> str:
        has_gaps = self._having("variational_gap", self._candidates)
        return "variational_gap" if has_gaps else "free_energy"

    @cached_property
    def _by_energy(self) -> Ranking | None:
        """By the free energies, since the gaps share the error of the true one."""
        bounds = [fit for fit in self._sound if not fit.is_nuts]
        return self._rank("free_energy", list(self._having(self._energy_column, bounds)))

    def _verdict_without_reference(self) -> Words:
        ranking = self._held_out
        unchecked = "Nothing here checks the uncertainty against the exact posterior."
        fitted = [fit for fit in self._sound if not fit.is_prior]
        if len(fitted) == 1 and fitted[0].is_nuts:
            return _say("{} {}.", fitted, _EXACT)
        if len(fitted) == 1:
            return _say("{} has no sound rival to be ranked against. {}", fitted, unchecked)
        if ranking is None:
            return ["No fit can be recommended without test rows, or distances from a reference."]
        if len(ranking.leaders) == 1:
            return _say("{} predicts the test rows best. {}", ranking.leaders, unchecked)
        return _say("The test rows do not tell {} apart. {}", ranking.leaders, unchecked)

    def _unconverged_but_better(self) -> Words:
        """Chains that disagree are no posterior, but held-out rows may still vouch for them."""
        if self._held_out is None:
            return []
        best, errors = self._held_out.leaders[0], max(self._held_out.errors, 2)
        for fit in self._having("test_log_density", self.study.fits):
            gain = Estimate.of_mean(fit.test_log_prob - best.test_log_prob)
            error = math.hypot(gain.stderr, fit.test_noise, best.test_noise)
            if fit not in self._sound and gain.value > errors * error:
                return _say(
                    " {} has not converged, but predicts the test rows better than {}, by {} nats "
                    "a row. It may serve for predictions on rows like these, but not as the truth.",
                    fit,
                    best,
                    format_estimate(gain.value, error),
                )
        return []

    def _prediction(self) -> Words:
        ranking = self._held_out
        if ranking is None or len(ranking.leaders) + len(ranking.behind) < 2:
            return []
        best, column = ranking.leaders[0], self._row_losses[0]
        value = format_estimate(*self._estimate(column, best)[:2])
        is_density = column == "test_log_density"
        what = "highest test log density" if is_density else "lowest generalisation error"
        words = _say("{} has the {}, {} nats a row", best, what, value)
        return [
            *words,
            *_standing(ranking),
            f" Differences are paired over the {len(best.test_log_prob):,} test rows, and one "
            f"under {ranking.errors:.1f} standard errors is a tie.",
        ]

    def _closeness(self) -> Words:
        ranking = self._by_distance(self._candidates)
        if ranking is None:
            return []
        best, reference = ranking.leaders[0], self.study.trusted_reference()
        value = format_estimate(*self._distances([best])[best][:2])
        is_alone = len(ranking.leaders) == 1 and not ranking.behind
        start = "{} lies {} from {}" if is_alone else "{} is nearest, at {} from {}"
        return [
            *_say(start, best, value, reference),
            *_standing(ranking),
            f" The unit is the reference's own uncertainty about the function: under {CLOSE} is "
            "close, and a fit with the right mean but no uncertainty scores 1.",
        ]

    def _energy(self) -> Words:
        ranking, column = self._by_energy, self._energy_column
        if ranking is None:
            return []
        best, is_alone = ranking.leaders[0], len(ranking.leaders) == 1 and not ranking.behind
        value = format_estimate(*self._estimate(column, best)[:2])
        if column == "variational_gap":
            start = "{} has a variational gap of" if is_alone else "{} has the smallest gap,"
        elif is_alone:
            return []
        else:
            start = "{} has the lowest free energy,"
        words = _say(start + " {} nats", best, value) + _standing(ranking)
        held_out = self._held_out
        if held_out and best in held_out.behind and held_out.leaders[0] in ranking.behind:
            words += _say(
                " Yet {} predicts the test rows better: a tighter bound is no promise of that.",
                held_out.leaders[0],
            )
        shapes = self.table["importance_k"]
        if narrow := [fit for fit in self._sound if shapes[fit.name] > MAX_PARETO_K]:
            words += _say(
                " The importance k of {} exceeds {}: in weight space, mass is missing that "
                "reweighting cannot restore. That is usual for a network, whose weights have many "
                "equivalent modes.",
                narrow,
                str(MAX_PARETO_K),
            )
        return words

    @cached_property
    def _coverages(self) -> dict[tuple[str, Fit], int]:
        """-1 where intervals are too narrow, 1 where too wide, and 0 where that is not shown."""
        fits = [fit for fit in self._sound if not fit.is_prior]
        found = {
            (column, fit): estimate
            for column in self._named("coverage")
            for fit, estimate in self._having(column, fits).items()
        }
        return {
            (column, fit): _miscoverage(estimate, len(fit.test_log_prob), LEVEL / len(found))
            for (column, fit), estimate in found.items()
        }

    def _intervals(self) -> Words:
        failed = {fit for (_, fit), side in self._coverages.items() if side}
        passed = list(dict.fromkeys(fit for _, fit in self._coverages if fit not in failed))
        if not passed:
            return []
        text = "The {} intervals of {} hold that share of the test targets, to within chance."
        return _say(text, f"{INTERVAL:.0%}", passed)

    def _warnings(self) -> Iterator[Words]:
        study = self.study
        for fit in study.fits:
            if fit not in self._sound:
                problems = "; ".join(fit.diagnostics.problems)
                role = "Nothing is measured against it" if fit is study.reference else None
                yield _say(
                    "{} has not converged: {}. {}.", fit, problems, role or "It is not ranked"
                )
            elif self.table.at[fit.name, "test_log_density"] == -math.inf:
                yield _say("{} gives some test row no probability at all.", fit)
        for (column, fit), side in self._coverages.items():
            if side:
                yield _say(
                    "The {} intervals of {} are too {}: they hold {} of the test targets{}.",
                    f"{INTERVAL:.0%}",
                    fit,
                    "wide" if side > 0 else "narrow",
                    f"{self.table.at[fit.name, column]:.1%}",
                    column.removeprefix("coverage").replace("[", " [", 1),
                )
        if self._held_out and (rows := len(self._held_out.leaders[0].test_log_prob)) < FEW_ROWS:
            yield [f"With only {rows} test rows, a tie says little, and the errors are rough."]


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


def _standing(ranking: Ranking) -> Words:
    """The end of a sentence about the best: its ties, and how far the others are behind."""
    ties = ranking.leaders[1:]
    words: Words = _say(", in a tie with {}.", ties) if ties else ["."]
    gaps = [_say("{} by {}", fit, format_estimate(*gap[:2])) for fit, gap in ranking.behind.items()]
    return [*words, " Behind: ", *_joined(gaps), "."] if gaps else words


def _say(template: str, *values: str | Fit | list[Fit]) -> Words:
    first, *rest = template.split("{}")
    words: Words = [first]
    for value, text in zip(values, rest, strict=True):
        words += _joined([[fit] for fit in value]) if isinstance(value, list) else [value]
        words.append(text)
    return words


def _joined(items: Sequence[Words]) -> Words:
    words = list(items[0])
    for place, item in enumerate(items[1:], 2):
        words += [" and " if place == len(items) else ", ", *item]
    return words
