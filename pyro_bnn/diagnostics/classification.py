"""Scores for a classifier's uncertainty, and the threshold at which it should abstain.

Each function takes a `Prediction` from any posterior, and `y` as for `Prediction.log_prob`. Every
pixel, token or label is one target, and masked targets are left out. Standard errors are over rows.
"""

from typing import Any

import numpy as np

from ..posterior.estimate import Estimate
from ..posterior.prediction import Prediction
from ..runtime import require_count
from . import scores, selective
from .blank import blank_as_refusal
from .classes import Score, by_row, require_classes, uncertainty, with_targets
from .rows import to_numpy
from .selective import RiskCoverage

__all__ = [
    "RiskCoverage",
    "accuracy",
    "auroc",
    "brier_score",
    "calibration_error",
    "risk_coverage",
    "threshold",
]


@blank_as_refusal()
def accuracy(prediction: Prediction, y: Any) -> Estimate:
    """How often the likeliest class is the target."""
    return scores.accuracy(with_targets(prediction, y))


@blank_as_refusal()
def brier_score(prediction: Prediction, y: Any) -> Estimate:
    """The mean of `sum_k (p_k - [y = k])²`; for Bernoulli outputs, of `(p - y)²`."""
    return scores.brier_score(with_targets(prediction, y))


@blank_as_refusal()
def calibration_error(prediction: Prediction, y: Any, *, bins: int = scores.BINS) -> Estimate:
    """The mean of |frequency - probability| over equal bins of probability.

    The event is the likeliest class, or for Bernoulli outputs a 1. Few rows bias it upwards.
    """
    bins = require_count("bins", bins)
    return scores.calibration_error(with_targets(prediction, y), bins)


@blank_as_refusal()
def risk_coverage(prediction: Prediction, y: Any) -> RiskCoverage:
    """The error among answered targets against their share, over all thresholds of `abstain`."""
    return selective.risk_coverage(with_targets(prediction, y))


def threshold(prediction: Prediction, y: Any, *, error: float) -> float:
    """The threshold for `abstain` that answers the most targets with at most this `error` rate.

    Choose it on validation rows. On new rows the rate is met only to within sampling error.
    """
    return risk_coverage(prediction, y).threshold_for(error)


@blank_as_refusal()
def auroc(
    prediction: Prediction, ood: Any, *, score: Score = "entropy", per_element: bool = False
) -> Estimate:
    """The chance that a case from outside the training distribution is the more uncertain.

    Args:
        prediction: At familiar inputs; or with a mask as `ood`, at both kinds.
        ood: The `Prediction` at strange inputs. Or a boolean mask of the strange cases in
            `prediction`, with an entry for each row, or shaped like its `entropy`.
        score: `"entropy"`, `"mutual_information"`, or `"confidence"`.
        per_element: Between two predictions, whether each pixel or label is a case. By default a
            row is one, with the mean of its scores.
    """
    require_classes(prediction)
    if isinstance(ood, Prediction):
        require_classes(ood, "ood")
        both = (uncertainty(each, score, per_element=per_element) for each in (prediction, ood))
        return selective.auroc_between(*both)
    if not isinstance(ood, list | tuple) and not hasattr(ood, "shape"):
        raise TypeError(f"ood must be a Prediction or a boolean mask, not a {type(ood).__name__}")
    mask, shape = to_numpy(ood), tuple(prediction.entropy.shape)
    values = uncertainty(prediction, score, per_element=mask.shape == shape)
    if mask.shape not in (shape, values.shape[:1]) or not np.isin(mask, (0, 1)).all():
        raise ValueError(
            f"ood must be a Prediction, or a boolean mask of shape {values.shape[:1]} or {shape}, "
            f"but it holds values from {mask.min(initial=0):g} to {mask.max(initial=0):g} in shape "
            f"{mask.shape}"
        )
    outside = by_row(prediction, mask) if mask.shape == shape else mask
    rows = np.repeat(np.arange(len(values)), values.shape[1])
    return selective.auroc(values.ravel(), outside.ravel() == 1, rows)
