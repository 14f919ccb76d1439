"""Whether uncertainty ranks cases: wrong answers behind right ones, and strange inputs last."""

import math
from dataclasses import dataclass

import numpy as np

from ..posterior.estimate import Estimate
from .blank import Blank
from .output import Output

_GROUPS = 20


@dataclass(frozen=True)
class RiskCoverage:
    """The error among the targets that are answered, for each threshold from the highest down."""

    thresholds: np.ndarray
    """The distinct probabilities of the likeliest class, as `Prediction.abstain` takes them."""
    coverage: np.ndarray
    """The share of targets that are answered."""
    risk: np.ndarray
    """The share of those answers that are wrong."""

    @property
    def area(self) -> float:
        """The mean, over targets, of the risk at the highest threshold that answers each."""
        return float(self.risk @ np.diff(self.coverage, prepend=0))

    def risk_at(self, coverage: float) -> float:
        """The risk at the highest threshold that answers at least this share of the targets."""
        if not 0 < coverage <= 1:
            raise ValueError(f"coverage is a share above 0 and at most 1, not {coverage!r}")
        return float(self.risk[np.searchsorted(self.coverage, coverage - 1e-12)])

    def threshold_for(self, error: float) -> float:
        """The lowest threshold whose risk is at most `error`; 0 if nothing need be withheld."""
        if not 0 <= error <= 1:
            raise ValueError(f"error is a rate between 0 and 1, not {error!r}")
        (allowed,) = np.nonzero(self.risk <= error)
        if not len(allowed):
            best = self.risk.argmin()
            raise ValueError(
                f"no threshold brings the error down to {error:g}; the lowest is "
                f"{self.risk[best]:.3g}, on {self.coverage[best]:.1%} of the targets"
            )
        return 0.0 if allowed[-1] == len(self.risk) - 1 else float(self.thresholds[allowed[-1]])


def risk_coverage(output: Output) -> RiskCoverage:
    return _curve(*_ranked(output)[:2])


def risk_area(output: Output) -> Estimate:
    """The area under the curve, with an error from leaving out each group of rows."""
    confidence, wrong, rows = _ranked(output)
    groups = np.unique(rows, return_inverse=True)[1] % _GROUPS
    count, error = groups.max() + 1, math.nan
    if count > 1:
        areas = [_curve(confidence[groups != g], wrong[groups != g]).area for g in range(count)]
        error = float(np.std(areas)) * math.sqrt(count - 1)
    return Estimate(_curve(confidence, wrong).area, error)


def auroc(scores: np.ndarray, outside: np.ndarray, rows: np.ndarray) -> Estimate:
    """The chance that a case from `outside` scores above one from inside, with ties as a half.

    The error is DeLong's, with the cases of one row taken together.
    """
    if outside.all() or not outside.any():
        raise Blank("the AUROC needs cases both inside and outside the distribution")
    if np.isnan(scores).any():
        raise Blank(f"the uncertainty of row {rows[np.isnan(scores)][0]} is not a number")
    high, low = scores[outside], scores[~outside]
    above, below = _share_below(high, low), 1 - _share_below(low, high)
    value = float(above.mean())
    influence = np.empty(len(scores))
    influence[outside], influence[~outside] = (
        (above - value) / len(high),
        (below - value) / len(low),
    )
    by_row = np.bincount(rows, influence)
    return Estimate(value, Estimate.of_mean(by_row * len(by_row)).stderr)


def auroc_between(inside: np.ndarray, outside: np.ndarray) -> Estimate:
    """For two sets of scores, each shaped (row, element)."""
    counts = [np.full(len(each), each.shape[1]) for each in (inside, outside)]
    rows = np.repeat(np.arange(len(inside) + len(outside)), np.concatenate(counts))
    return auroc(np.concatenate([inside.ravel(), outside.ravel()]), rows >= len(inside), rows)


def _share_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    others = np.sort(others)
    ends = np.searchsorted(others, values, "left") + np.searchsorted(others, values, "right")
    return ends / (2 * len(others))


def _ranked(output: Output) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each scored target's confidence, whether it is missed, and its row; the surest first."""
    scored = output.require_scored()
    confidence = output.confidence[scored]
    order = np.argsort(-confidence)
    return confidence[order], ~output.correct[scored][order], np.nonzero(scored)[0][order]


def _curve(confidence: np.ndarray, wrong: np.ndarray) -> RiskCoverage:
    (ends,) = np.nonzero(np.diff(confidence, append=-1))  # A threshold cannot part equal values.
    return RiskCoverage(
        confidence[ends], (ends + 1) / len(wrong), wrong.cumsum()[ends] / (ends + 1)
    )
