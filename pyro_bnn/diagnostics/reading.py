"""What a comparison's table says in plain words, and no more than its errors allow."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from ..posterior.estimate import Estimate, format_estimate
from .fit import Fit
from .loo import MAX_PARETO_K
from .ranking import Ranking, Standings
from .scores import INTERVAL

CLOSE = 0.3
"""A distance from the reference that hardly changes a prediction or its interval."""
FEW_ROWS = 50
_EXACT = "passed its convergence checks, so it is taken for the exact posterior"

Words = list[str | Fit]
"""Text, with the fits that it names left as they are, so that a page can colour them."""


class Finding(NamedTuple):
    topic: str
    words: Words


class Reading(Standings):
    """A fit that has not converged is warned of."""

    @cached_property
    def verdict(self) -> Words:
        """Which fit to trust."""
        sound, reference = self.sound, self.study.reference
        if not sound:
            return ["No fit has converged, so trust none of these figures yet."]
        if reference not in sound or not self.candidates:
            return self._verdict_without_reference() + self._unconverged_but_better()
        assert reference is not None
        opening = _say("{} {}. ", reference, _EXACT if reference.is_nuts else "is the reference")
        ranking = self.by_distance(self.candidates)
        if ranking is None:
            return opening + self._verdict_without_reference()
        close = [fit for fit in self.candidates if self.distance_end(fit, 1) < CLOSE]
        if close:
            words = _say("{} can stand in for it on rows like these.", close)
        elif all(self.distance_end(fit, -1) > CLOSE for fit in self.candidates):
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
        if self.held_out and reference in self.held_out.behind:
            words += _say(
                " On this one data set, though, {} predicts better.", self.held_out.leaders[0]
            )
        elif self.held_out and not self.held_out.behind:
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

    def _verdict_without_reference(self) -> Words:
        ranking = self.held_out
        unchecked = "Nothing here checks the uncertainty against the exact posterior."
        fitted = [fit for fit in self.sound if not fit.is_prior]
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
        if self.held_out is None:
            return []
        best, errors = self.held_out.leaders[0], max(self.held_out.errors, 2)
        for fit in self.having("test_log_density", self.study.fits):
            gain = Estimate.of_mean(fit.test_log_prob - best.test_log_prob)
            error = math.hypot(gain.stderr, fit.test_noise, best.test_noise)
            if fit not in self.sound and gain.value > errors * error:
                return _say(
                    " {} has not converged, but predicts the test rows better than {}, by {} nats "
                    "a row. It may serve for predictions on rows like these, but not as the truth.",
                    fit,
                    best,
                    format_estimate(gain.value, error),
                )
        return []

    def _prediction(self) -> Words:
        ranking = self.held_out
        if ranking is None or len(ranking.leaders) + len(ranking.behind) < 2:
            return []
        best, column = ranking.leaders[0], self.row_losses[0]
        value = format_estimate(*self.estimate(column, best)[:2])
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
        ranking = self.by_distance(self.candidates)
        if ranking is None:
            return []
        best, reference = ranking.leaders[0], self.study.trusted_reference()
        value = format_estimate(*self.distances([best])[best][:2])
        is_alone = len(ranking.leaders) == 1 and not ranking.behind
        start = "{} lies {} from {}" if is_alone else "{} is nearest, at {} from {}"
        return [
            *_say(start, best, value, reference),
            *_standing(ranking),
            f" The unit is the reference's own uncertainty about the function: under {CLOSE} is "
            "close, and a fit with the right mean but no uncertainty scores 1.",
        ]

    def _energy(self) -> Words:
        ranking, column = self.by_energy, self.energy_column
        if ranking is None:
            return []
        best, is_alone = ranking.leaders[0], len(ranking.leaders) == 1 and not ranking.behind
        value = format_estimate(*self.estimate(column, best)[:2])
        if column == "variational_gap":
            start = "{} has a variational gap of" if is_alone else "{} has the smallest gap,"
        elif is_alone:
            return []
        else:
            start = "{} has the lowest free energy,"
        words = _say(start + " {} nats", best, value) + _standing(ranking)
        held_out = self.held_out
        if held_out and best in held_out.behind and held_out.leaders[0] in ranking.behind:
            words += _say(
                " Yet {} predicts the test rows better: a tighter bound is no promise of that.",
                held_out.leaders[0],
            )
        shapes = self.table["importance_k"]
        if narrow := [fit for fit in self.sound if shapes[fit.name] > MAX_PARETO_K]:
            words += _say(
                " The importance k of {} exceeds {}: in weight space, mass is missing that "
                "reweighting cannot restore. That is usual for a network, whose weights have many "
                "equivalent modes.",
                narrow,
                str(MAX_PARETO_K),
            )
        return words

    def _intervals(self) -> Words:
        failed = {fit for (_, fit), side in self.coverages.items() if side}
        passed = list(dict.fromkeys(fit for _, fit in self.coverages if fit not in failed))
        if not passed:
            return []
        text = "The {} intervals of {} hold that share of the test targets, to within chance."
        return _say(text, f"{INTERVAL:.0%}", passed)

    def _warnings(self) -> Iterator[Words]:
        study = self.study
        for fit in study.fits:
            if fit not in self.sound:
                problems = "; ".join(fit.diagnostics.problems)
                role = "Nothing is measured against it" if fit is study.reference else None
                yield _say(
                    "{} has not converged: {}. {}.", fit, problems, role or "It is not ranked"
                )
            elif self.table.at[fit.name, "test_log_density"] == -math.inf:
                yield _say("{} gives some test row no probability at all.", fit)
        for (column, fit), side in self.coverages.items():
            if side:
                yield _say(
                    "The {} intervals of {} are too {}: they hold {} of the test targets{}.",
                    f"{INTERVAL:.0%}",
                    fit,
                    "wide" if side > 0 else "narrow",
                    f"{self.table.at[fit.name, column]:.1%}",
                    column.removeprefix("coverage").replace("[", " [", 1),
                )
        if self.held_out and (rows := len(self.held_out.leaders[0].test_log_prob)) < FEW_ROWS:
            yield [f"With only {rows} test rows, a tie says little, and the errors are rough."]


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
