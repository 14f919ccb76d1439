"""Predictions beside the targets: a panel for each fit and output."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ..blank import Blank
from ..fit import INTERVAL_DRAWS, Fit
from ..output import Output
from ..scores import INTERVAL
from ..study import Study
from .bands import draw_bands, find_column
from .style import (
    GUIDE_LINE,
    WARNING,
    colour,
    columns_for,
    each_fit,
    element_label,
    legend,
    limits,
    literal,
    panels,
    some,
    target_label,
    title,
)

_MAX_OUTPUTS = 3
_MAX_POINTS = 120


def predictions(study: Study, table: pd.DataFrame) -> Figure:
    """Bands over one input column; else predicted against observed; for classes, confidence."""
    numbers = [site for site, is_classes in study.outputs.items() if not is_classes]
    sites = numbers[:_MAX_OUTPUTS] or list(study.outputs)[:_MAX_OUTPUTS]
    if not sites:
        raise Blank("there are no rows to predict")
    column = find_column(study) if numbers else None
    outputs = {site: _predicting(study, site) for site in sites}
    fits = [fit for fit in study.fits if any(fit in found for found in outputs.values())]
    first = {site: next(f for f in study.reference_first if f in outputs[site]) for site in sites}
    sizes = {site: first[site].output(site).target.shape[1] if numbers else 1 for site in sites}
    shown = [(s, int(e)) for s in sites for e in some(sizes[s], _MAX_OUTPUTS // len(sites))]
    columns = len(fits) if len(shown) > 1 else columns_for(len(fits))
    size = (3.4, 2.8) if len(fits) > 1 else (6.0, 3.8)
    figure, axes = panels(len(shown) * len(fits), columns, size)
    remaining = iter(axes)
    for site, element in shown:
        name = literal(element_label(target_label(study, site), element, sizes[site]), 30)
        for fit, ax in zip(fits, remaining, strict=False):
            title(ax, fit)
            if fit not in outputs[site]:
                ax.set_axis_off()
            elif not numbers:
                _confidence(ax, fit.output(site), colour(study, fit), name)
            elif column is not None:
                draw_bands(ax, column, fit, site, element, colour(study, fit))
                ax.set(xlabel=literal((study.input_names or ["input"])[0]), ylabel=name)
            else:
                _against_observed(ax, fit, site, element, colour(study, fit))
                ax.set(xlabel=f"observed {name}", ylabel=f"predicted {name}")
    rows = study.predicted
    if not numbers:
        figure.suptitle(f"Confidence on the {rows} rows")
        key: dict[str, Any] = {
            "right": Patch(color="0.3", alpha=0.5),
            "wrong": Patch(fill=False, edgecolor=WARNING, hatch="////"),
        }
    elif column is not None:
        figure.suptitle(f"Predictive mean and {INTERVAL:.0%} bands")
        key = {
            "function": Patch(color="0.3", alpha=0.5, linewidth=0),
            "with noise": Patch(color="0.3", alpha=0.15, linewidth=0),
            column.label: Line2D([], [], color="0.4", marker=".", linestyle=""),
        }
    else:
        figure.suptitle(f"Predictive means and {INTERVAL:.0%} intervals on the {rows} rows")
        key = {
            "interval holds the target": Line2D([], [], color="0.3", marker=".", linestyle=""),
            "interval misses it": Line2D([], [], color=WARNING, marker="x", linestyle=""),
        }
    legend(figure, list(key.values()), list(key))
    return figure


def _predicting(study: Study, site: str) -> list[Fit]:
    """The fits that predict the site."""

    def read(fit: Fit) -> Output:
        if fit.output(site).is_classes != study.outputs[site]:
            raise Blank
        return fit.output(site)

    return list(each_fit(study.fits, read, "there are no rows to predict"))


def _against_observed(ax: Axes, fit: Fit, site: str, element: int, shade: str) -> None:
    output = fit.output(site)
    scored = np.flatnonzero(output.scored[:, element])
    rows = scored[some(len(scored), _MAX_POINTS)]
    ends = fit.predict(site, fit.count(INTERVAL_DRAWS)).interval(INTERVAL)
    low, high = (fit.by_row(site, end)[rows, element] for end in ends)
    target, mean = output.target[rows, element], output.mean[rows, element]
    inside = (low <= target) & (target <= high)
    ax.vlines(target, low, high, color=shade, alpha=0.3, linewidth=0.8)
    ax.plot(target[inside], mean[inside], ".", color=shade, markersize=4)
    ax.plot(target[~inside], mean[~inside], "x", color=WARNING, markersize=3.5)
    ax.axline((0, 0), slope=1, **GUIDE_LINE)
    left, right = limits([target])
    bottom, top = limits([target, mean])
    ax.set(xlim=(left, right), ylim=(bottom - (right - left) / 6, top + (right - left) / 6))


def _confidence(ax: Axes, output: Output, shade: str, name: str) -> None:
    confidence, edges = output.confidence, np.linspace(1 / output.class_count, 1, 16)
    right, wrong = (
        np.histogram(confidence[output.scored & chosen].clip(edges[0], 1), edges)[0]
        for chosen in (output.correct, ~output.correct)
    )
    ax.stairs(right, edges, fill=True, color=shade, alpha=0.5)
    ax.stairs(wrong, edges, color=WARNING, hatch="////")
    ax.set(xlabel=f"probability of the likeliest {name}", ylabel="targets")
    ax.yaxis.set_major_locator(MaxNLocator(5, integer=True))
