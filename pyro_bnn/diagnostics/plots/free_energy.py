"""Free energy against held-out error: where the two rankings part."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ..blank import Blank
from ..study import Study
from .style import GUIDE_LINE, WARNING, colour, legend, literal, panels

_MARKERS = "osD^vP<>"
_OUTLYING = 100
_MIN_NATS = 2.0
"""The axis spans at least this, so that Monte Carlo noise does not look like a difference."""


def free_energy(study: Study, table: pd.DataFrame) -> Figure:
    """Where a gap is not known, the free energy or the test log density stands in for it."""
    energy = "variational_gap" if table["variational_gap"].notna().any() else "free_energy"
    has_gap = table["generalisation_gap"].notna().any()
    column = "generalisation_gap" if has_gap else "test_log_density"
    known = (table[[energy, column]].abs() < np.inf).all(axis=1)
    fits = [fit for fit in study.fits if known[fit.name]]
    if not fits:
        raise Blank("it needs test rows, and a guide with a free energy")
    figure, (ax,) = panels(1, 1, (6.5, 4.0))
    handles: list[Any] = []
    labels = [fit.label for fit in fits]
    for index, fit in enumerate(fits):
        row = table.loc[fit.name]
        handles.append(
            ax.errorbar(
                row[energy],
                row[column],
                xerr=row[f"{energy}_se"],
                yerr=row[f"{column}_se"],
                fmt=_MARKERS[index % len(_MARKERS)],
                color=colour(study, fit),
                capsize=2,
            )
        )
    if has_gap:
        line, reference = ax.axhline(0, **GUIDE_LINE), study.trusted_reference()
        if reference not in fits:
            handles.append(line)
            labels.append(reference.label)
        ax.set_ylabel("generalisation gap (nats a row; lower is better)")
    else:
        ax.set_ylabel("test log density (nats a row; higher is better)")
        if study.reference is not None:
            ax.set_title(
                literal(f"No gap is measured to {study.reference.label}", 70), color=WARNING
            )
    if energy == "variational_gap":
        ax.set_xlabel("variational gap: KL(guide, posterior) in nats")
    else:
        ax.set_xlabel("free energy (nats; lower is a tighter bound)")
    _scale(ax, table.loc[known, energy].abs())
    figure.suptitle("Free energy against generalisation, ± one standard error")
    legend(figure, handles, labels)
    return figure


def _scale(ax: Any, sizes: pd.Series) -> None:
    """One very loose bound, as Laplace's often is, would push all others into one point."""
    usual = max(sizes.quantile(0.5, interpolation="lower"), _MIN_NATS)
    if sizes.max() > _OUTLYING * usual:
        ax.set_xscale("symlog", linthresh=1)
        ax.margins(0.12)
        return
    ax.ticklabel_format(useOffset=False)
    ax.margins(0.12)
    left, right = ax.get_xlim()
    widen = max(_MIN_NATS - (right - left), 0) / 2
    ax.set_xlim(left - widen, right + widen)
    ax.locator_params(axis="x", nbins=6)
