"""What the plots share: a colour a fit, grids of panels, legends, and text taken literally."""

import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D

from ..blank import Blank
from ..fit import Fit
from ..study import Study

T = TypeVar("T")

WARNING = "#c00000"
GUIDE_LINE: dict[str, Any] = {"color": "0.55", "linestyle": "--", "linewidth": 0.8, "zorder": 0}
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7b52ab", "#8c8c00"]
# matplotlib's own font lacks Chinese, Japanese and Korean; each system has one of these.
_WIDER_FONTS = ["Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic"]


def colour(study: Study, fit: Fit) -> Any:
    """Black for a reference that can be trusted; the others in the order given."""
    if fit is study.reference and fit.diagnostics.converged is not False:
        return "#222222"
    return shades(len(study.fits))[study.fits.index(fit)]


def shades(count: int) -> list[Any]:
    if count > len(_COLOURS):
        return [matplotlib.colormaps["turbo"]((index + 1) / (count + 1)) for index in range(count)]
    return _COLOURS[:count]


@contextmanager
def styled() -> Iterator[None]:
    """Our own settings, under which `literal` text stays text whatever the user's are."""
    installed = fontManager.get_font_names()
    fonts = [*matplotlib.rcParams["font.family"], *(f for f in _WIDER_FONTS if f in installed)]
    text = {"text.usetex": False, "text.parse_math": True, "font.size": 9, "font.family": fonts}
    with matplotlib.rc_context(text):
        yield


def literal(text: str, width: int = 40) -> str:
    """Wrapped, and safe from matplotlib's maths."""
    return textwrap.fill(str(text), width).replace("$", r"\$")


def target_label(study: Study, site: str) -> str:
    return study.target_name if study.target_name and len(study.outputs) == 1 else site


def element_label(name: str, index: int, size: int) -> str:
    return name if size == 1 else f"{name}[{index}]"


def some(size: int, most: int) -> np.ndarray:
    """At most `most` indices, spread evenly."""
    return np.linspace(0, size - 1, min(size, most)).astype(int)


def limits(arrays: Iterable[np.ndarray], tail: float = 0.0) -> tuple[float, float]:
    """A padded range that holds each array but for a share `tail` at either end."""
    finite = [array[np.isfinite(array)] for array in arrays]
    ends = [np.quantile(array, [tail, 1 - tail]) for array in finite if array.size]
    low, high = (np.min(ends), np.max(ends)) if ends else (0.0, 0.0)
    margin = 0.08 * (high - low) or 1.0
    return low - margin, high + margin


def each_fit(fits: Iterable[Fit], read: Callable[[Fit], T], otherwise: str) -> dict[Fit, T]:
    """`read` of each fit that has it. With none, the plot is blank for the reason `otherwise`."""
    found = {}
    for fit in fits:
        with suppress(Blank):
            found[fit] = read(fit)
    if not found:
        raise Blank(otherwise)
    return found


def columns_for(count: int) -> int:
    """A number of columns that leaves few gaps."""
    return {4: 2, 7: 4, 8: 4}.get(count, 3)


def panels(count: int, columns: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    """A figure that pyplot does not know of, with `count` panels of `size` inches in rows."""
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    inches = (max(size[0] * columns, 6), size[1] * rows + 0.8)
    figure = Figure(figsize=inches, layout=ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.06))
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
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
