"""The plots of a comparison. To add one, write its function and list it in `PLOTS`."""

from collections.abc import Callable, Iterator

import pandas as pd
from matplotlib.figure import Figure

from ..blank import Blank
from ..study import Study
from .calibration import calibration
from .classes import histograms, risk_coverage
from .free_energy import free_energy
from .marginals import marginals, pairs
from .predictions import predictions
from .style import styled
from .traces import traces
from .training import training

PLOTS: dict[str, Callable[[Study, pd.DataFrame], Figure]] = {
    "free_energy": free_energy,
    "predictions": predictions,
    "marginals": marginals,
    "pairs": pairs,
    "traces": traces,
    "calibration": calibration,
    "risk_coverage": risk_coverage,
    "uncertainty": histograms,
    "training": training,
}
"""Each function raises `Blank` where its plot does not apply."""


def draw(kind: str, study: Study, table: pd.DataFrame) -> Figure:
    if kind not in PLOTS:
        raise ValueError(f"kind must be one of {list(PLOTS)}, not {kind!r}")
    try:
        return _draw(kind, study, table)
    except Blank as reason:
        raise ValueError(f"there is no {kind!r} plot: {reason}") from None


def draw_all(study: Study, table: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    for kind in PLOTS:
        try:
            yield kind, _draw(kind, study, table)
        except Blank:
            continue


def _draw(kind: str, study: Study, table: pd.DataFrame) -> Figure:
    with styled():
        return PLOTS[kind](study, table)
