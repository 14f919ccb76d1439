"""The plots of a comparison. To add one, write its function and list it in `PLOTS`."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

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


class Plot(NamedTuple):
    draw: Callable[[Study, pd.DataFrame], Figure]
    """It raises `Blank` where the plot does not apply."""
    heading: str
    caption: str
    """How to read it, for the report."""


PLOTS = {
    "free_energy": Plot(
        free_energy,
        "Free energy and generalisation",
        "Training moves a guide to the left. That need not improve its held-out score.",
    ),
    "predictions": Plot(
        predictions,
        "Predictions",
        "Look for misses that follow a pattern, and for fits that are surer than the others.",
    ),
    "marginals": Plot(
        marginals,
        "Marginal densities",
        "A fit whose peak is narrower than the reference's is too sure of that quantity.",
    ),
    "pairs": Plot(
        pairs,
        "Joint draws",
        "A cloud that does not lean as the reference's does has missed a correlation.",
    ),
    "traces": Plot(
        traces,
        "Chains",
        "Chains that mix overlap, do not drift, and have flat histograms of their ranks.",
    ),
    "calibration": Plot(
        calibration,
        "Calibration",
        "Under the diagonal, what a fit calls likely comes true less often than it says.",
    ),
    "risk_coverage": Plot(
        risk_coverage,
        "Abstaining",
        "If a fit knows when it may be wrong, its error falls as it answers less.",
    ),
    "uncertainty": Plot(
        histograms,
        "Uncertainty of right and wrong answers",
        "Wrong answers should lie to the right of the others.",
    ),
    "training": Plot(
        training,
        "Training",
        "A loss that is still falling at its end needed more steps.",
    ),
}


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
        return PLOTS[kind].draw(study, table)
