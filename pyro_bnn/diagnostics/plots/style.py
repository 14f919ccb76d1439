"""What the plots share: a colour a fit, grids of panels, legends, and text taken literally."""

import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ..blank import Blank
from ..fit import Fit
from ..study import Study

T = TypeVar("T")

WARNING = "#c00000"
GUIDE_LINE: dict[str, Any] = {"color": "0.55", "linestyle": "--", "linewidth": 0.8, "zorder": 0}
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7b52ab", "#8c8c00"]


def colour(study: Study, fit: Fit) -> Any:
    """Black for a reference that can be trusted; the others in the order given."""
    if fit is study.reference and fit.diagnostics.converged is not False:
        return "#222222"
    index = study.fits.index(fit)
    if len(study.fits) > len(_COLOURS):
        return matplotlib.colormaps["turbo"]((index + 1) / (len(study.fits) + 1))
    return _COLOURS[index]


def literal(text: str, width: int = 40) -> str:
    """Wrapped, and safe from matplotlib's maths."""
    return textwrap.fill(str(text), width).replace("$", r"\$")


def each_fit(fits: Iterable[Fit], read: Callable[[Fit], T], otherwise: str) -> dict[Fit, T]:
    """`read` of each fit that has it. With none, the plot is blank for the reason `otherwise`."""
    found = {}
    for fit in fits:
        with suppress(Blank):
            found[fit] = read(fit)
    if not found:
        raise Blank(otherwise)
    return found


def panels(
    count: int, columns: int, size: tuple[float, float] = (3.4, 2.8), **shared: Any
) -> tuple[Figure, list[Axes]]:
    """A figure that pyplot does not know of, with `count` panels of `size` inches in rows."""
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    inches = (max(size[0] * columns, 6), size[1] * rows + 0.8)
    figure = Figure(figsize=inches, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for unused in axes[count:]:
        unused.remove()
    for ax in axes[:count]:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes[:count]


def title(ax: Axes, fit: Fit) -> None:
    failed = fit.diagnostics.converged is False
    ax.set_title(literal(fit.label, 36), color=WARNING if failed else "black")


def legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Below the panels. Labels are set afterwards, as matplotlib drops any that start with `_`."""
    labels = [literal(label) for label in labels]
    longest = max(len(line) for label in labels for line in label.split("\n"))
    columns = max(1, int(figure.get_figwidth() / (0.075 * longest + 0.7)))
    box = figure.legend(
        handles, ["."] * len(labels), loc="outside lower center", ncols=columns, frameon=False
    )
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=label, color=WARNING if "CONVERGED)" in label else "black")
    figure.set_figheight(figure.get_figheight() + 0.18 * (math.ceil(len(labels) / columns) - 1))


def fit_legend(figure: Figure, study: Study, fits: Iterable[Fit]) -> None:
    fits = list(fits)
    handles = [Line2D([], [], color=colour(study, fit), linewidth=3) for fit in fits]
    legend(figure, handles, [fit.label for fit in fits])
