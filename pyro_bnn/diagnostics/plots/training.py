"""Training curves."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ..blank import Blank
from ..study import Study
from .style import colour, columns_for, fit_legend, limits, panels

_TERMS = {
    "loss": "loss",
    "fit": "fit term",
    "kl": "KL term",
    "validation": "validation log density",
}
_POINTS = 100


def training(study: Study, table: pd.DataFrame) -> Figure:
    histories = {
        fit: history for fit in study.fits if (history := fit.posterior.history) is not None
    }
    curves = {
        term: {
            fit: _averaged(history[term])
            for fit, history in histories.items()
            if term in history and np.isfinite(history[term]).any()
        }
        for term in _TERMS
    }
    curves = {term: found for term, found in curves.items() if found}
    if not curves:
        raise Blank("no posterior has a training history")
    figure, axes = panels(len(curves), columns_for(len(curves)), (3.8, 3.0))
    for ax, (term, found) in zip(axes, curves.items(), strict=True):
        for fit, curve in found.items():
            marker = "." if len(curve) < 30 else ""
            ax.plot(curve.index, curve, color=colour(study, fit), linewidth=1.2, marker=marker)
        # The first steps, or a spike, can be larger by orders of magnitude and flatten the rest.
        settled = (curve.iloc[len(curve) // 30 :] for curve in found.values())
        ax.set_ylim(limits(c[c <= c.quantile(0.98, "higher")].to_numpy() for c in settled))
        ax.set(xlabel="step", title=_TERMS[term])
        ax.locator_params(axis="x", nbins=5)
    figure.suptitle(
        "Training, averaged over windows (the first steps and spikes may lie off the scale)"
    )
    fit_legend(figure, study, histories)
    return figure


def _averaged(values: pd.Series) -> pd.Series:
    """The finite values, averaged over windows of steps."""
    finite = values[np.isfinite(values)].reset_index()
    windows = np.arange(len(finite)) * _POINTS // len(finite)
    return finite.groupby(windows).mean().set_index("step").iloc[:, 0]
