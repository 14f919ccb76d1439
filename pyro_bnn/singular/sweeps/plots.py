"""A sweep's plots: a row of panels for each problem."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter, ScalarFormatter

from ...diagnostics.plots.style import GUIDE_LINE, legend, literal, panels, shades, some, styled
from .slopes import error_line, free_energy_line


@styled()
def coefficients(table: pd.DataFrame, found: pd.DataFrame) -> Figure:
    """Each method's two slopes with their intervals, beside λ."""
    colours = _colours(table)
    figure, rows = _grid(found, (4.2, 0.9 + 0.3 * len(colours)))
    for problem, rlct, axes in rows:
        own = found[found["problem"] == problem]
        for ax, name in zip(axes, ("vfe", "vge"), strict=True):
            for place, row in enumerate(own.to_dict("records")):
                colour, column = colours[row["method"]], f"lambda_{name}"
                ax.hlines(place, row[f"{column}_low"], row[f"{column}_high"], color=colour)
                ax.plot(row[column], place, "o", color=colour)
            ax.axvline(rlct, **GUIDE_LINE)
            ax.set(ylim=(len(own) - 0.5, -0.5), xlabel=rf"$\lambda_\mathrm{{{name}}}$", yticks=[])
            ax.set_xlim(left=min(0, ax.get_xlim()[0]))
        axes[0].set_yticks(range(len(own)), [literal(method, 30) for method in own["method"]])
    legend(figure, [Line2D([], [], **GUIDE_LINE)], ["λ; bars are 95% intervals"])
    return figure


@styled()
def scaling(table: pd.DataFrame, found: pd.DataFrame) -> Figure:
    """Every cell, with the lines whose slopes are the coefficients."""
    colours = _colours(table)
    figure, rows = _grid(found, (4.4, 3.4))
    for problem, rlct, (left, right) in rows:
        own = table[table["problem"] == problem]
        sizes = np.unique(own["n"])
        ends = sizes[[0, -1]].astype(float)
        for method, cells in own.groupby("method", sort=False):
            dots = {"color": colours[method], "s": 9, "alpha": 0.6, "linewidths": 0}
            left.scatter(cells["n"], cells["normalised_free_energy"], **dots)
            line = free_energy_line(cells)
            left.plot(ends, line.intercept + line.slope * np.log(ends), color=colours[method])
            right.scatter(1 / cells["n"], cells["generalisation_error"], **dots)
            slope = error_line(cells).slope
            right.plot([0, 1 / ends[0]], [0, slope / ends[0]], color=colours[method])
        left.plot(ends, rlct * np.log(ends), **GUIDE_LINE)
        right.plot([0, 1 / ends[0]], [0, rlct / ends[0]], **GUIDE_LINE)
        left.set(xscale="log", xlabel="n", ylabel="normalised free energy")
        left.set_xticks(sizes[some(len(sizes), 4)])
        left.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        right.set(xlabel="1 / n", ylabel="generalisation error", xlim=0)
        right.locator_params(axis="x", nbins=5)
    handles = [Line2D([], [], color=colour, linewidth=3) for colour in colours.values()]
    legend(figure, [*handles, Line2D([], [], **GUIDE_LINE)], [*colours, "λ log n and λ / n"])
    return figure


def _grid(
    found: pd.DataFrame, size: tuple[float, float]
) -> tuple[Figure, Iterator[tuple[str, float, list[Axes]]]]:
    problems = found.drop_duplicates("problem")
    figure, axes = panels(2 * len(problems), 2, size)
    pairs = [axes[i : i + 2] for i in range(0, len(axes), 2)]
    for problem, (left, _) in zip(problems["problem"], pairs, strict=True):
        left.set_title(literal(problem), loc="left")
    return figure, zip(problems["problem"], problems["rlct"], pairs, strict=True)


def _colours(table: pd.DataFrame) -> dict[str, Any]:
    methods = table["method"].unique()
    return dict(zip(methods, shades(len(methods)), strict=True))


PLOTS = {"coefficients": coefficients, "scaling": scaling}
