"""Read a prediction of classes into arrays shaped (row, element)."""

from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from ..posterior.prediction import Prediction
from .output import Output
from .rows import as_rows, observed_values

Score = Literal["entropy", "mutual_information", "confidence"]
"""What measures uncertainty. `"confidence"` stands for one less the likeliest probability."""


def require_classes(prediction: Any, name: str = "prediction") -> None:
    if not isinstance(prediction, Prediction):
        raise TypeError(
            f"{name} must be a Prediction, from posterior.predict(x), not a "
            f"{type(prediction).__name__}"
        )
    if not prediction.is_classes:
        raise ValueError(f"the site {prediction.site!r} does not hold classes")


def with_targets(prediction: Prediction, y: Any) -> Output:
    """The model reads `y`, so what it masks, as with `ignore_index`, is masked here."""
    require_classes(prediction)
    if y is None:
        raise TypeError("this needs the targets y")
    evaluation = prediction._scored(y)
    targets = observed_values(evaluation.dataset, evaluation.parameters, [prediction.site])
    output = class_output(prediction, targets[prediction.site], prediction.draws)
    if np.isnan(output.mean).any():
        row = np.nonzero(np.isnan(output.mean))[0][0]
        raise ValueError(f"the prediction of row {row} is not a number")
    if not np.isin(output.target[output.require_scored()], np.arange(output.class_count)).all():
        raise ValueError("y must hold whole class labels")
    return output


def class_output(prediction: Prediction, target: np.ndarray, effective_draws: float) -> Output:
    """`target` is the site's value, with NaN where it is masked."""
    probs, many = prediction.probs, not prediction.is_binary
    if many and target.size == probs.numel():  # One-hot labels.
        target = target.reshape(probs.shape) @ np.arange(probs.shape[-1])
    confidence = _confidence(prediction)
    return Output(
        mean=by_row(prediction, probs, classes=many),
        spread=by_row(prediction, prediction.epistemic.sqrt(), classes=many),
        target=by_row(prediction, target.reshape(confidence.shape)),
        pit=np.empty(0),
        is_classes=True,
        effective_draws=effective_draws,
        confidence=by_row(prediction, confidence),
    )


def uncertainty(prediction: Prediction, score: Score, *, per_element: bool) -> np.ndarray:
    """Shaped (row, element); unless `per_element`, with each row's mean as its one element."""
    if score not in get_args(Score):
        raise ValueError(f"score must be one of {list(get_args(Score))}, not {score!r}")
    values = 1 - _confidence(prediction) if score == "confidence" else getattr(prediction, score)
    values = by_row(prediction, values)
    return values if per_element else values.mean(1, keepdims=True)


def by_row(prediction: Prediction, values: Any, *, classes: bool = False) -> np.ndarray:
    if prediction._axis is None:
        raise ValueError(f"the site {prediction.site!r} has no rows")
    return as_rows(values, prediction._axis, classes=classes)


def _confidence(prediction: Prediction) -> Tensor:
    """In the prediction's own precision, so that a threshold parts it as `abstain` does."""
    probs = prediction.probs
    return torch.maximum(probs, 1 - probs) if prediction.is_binary else probs.amax(-1)
