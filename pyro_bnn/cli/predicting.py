"""The table that `predict` writes: a row for each of the user's, in the target's own units."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..posterior.base import Posterior
from ..posterior.prediction import Prediction
from .new_rows import read_new_rows
from .process import tell
from .schema import Schema
from .sheet import listed


def predict_table(
    posterior: Posterior, schema: Schema, path: Path, decimal: str | None, level: float, seed: int
) -> pd.DataFrame:
    rows = read_new_rows(path, schema, decimal)
    tell(*rows.notes)
    known = (rows.problems == "").to_numpy()
    prediction, classes = posterior.predict(rows.x[known], seed=seed), schema.classes
    found = _classes(prediction, classes) if classes else _numbers(prediction, level)
    added = pd.DataFrame(found, rows.cells.index[known]).reindex(rows.cells.index)
    added = added.assign(note=rows.problems).add_prefix(f"{schema.target}_")
    if len(replaced := rows.cells.columns.intersection(added.columns)):
        tell(f"the predictions take the place of the columns {listed(replaced)}")
    tell(f"predicted {known.sum():,} of {len(known):,} rows")
    return pd.concat([rows.cells.drop(columns=replaced), added], axis=1)


def _numbers(prediction: Prediction, level: float) -> dict[str, Any]:
    low, high = prediction.interval(level)
    columns = {
        "mean": prediction.mean,
        "low": low,
        "high": high,
        "epistemic_sd": prediction.epistemic.sqrt(),
        "aleatoric_sd": prediction.aleatoric.sqrt(),
    }
    return {name: values.numpy(force=True).ravel() for name, values in columns.items()}


def _classes(prediction: Prediction, classes: list[str]) -> dict[str, Any]:
    probs, epistemic = prediction.probs.numpy(force=True), prediction.mutual_information
    return {
        "class": np.array(classes, object)[probs.argmax(1)],
        **{f"p_{name}": column for name, column in zip(classes, probs.T, strict=True)},
        "epistemic_nats": epistemic.numpy(force=True),
        "aleatoric_nats": (prediction.entropy - epistemic).numpy(force=True),
    }
