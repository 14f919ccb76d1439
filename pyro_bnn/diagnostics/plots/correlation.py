"""Correlations between weights, and their size for each pair of layers."""

from collections.abc import Mapping

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..correlation import Correlations
from .style import literal, panels

_MAX_LABELS = 18
_MAX_WRITTEN = 8


def draw_correlations(found: Mapping[str, Correlations]) -> Figure:
    """A row for each posterior, all on the same colour scales."""
    longest = max(len(layer) for each in found.values() for layer in each.weights["layer"])
    margin = 0.07 * min(longest, 60)
    figure, axes = panels(2 * len(found), 2, (4.8 + margin, 3.7 + margin))
    pairs = np.abs(np.concatenate([np.r_[each.within, each.across] for each in found.values()]))
    pairs = pairs[np.isfinite(pairs)]
    # Five times the noise at least, so that independent weights look pale.
    least = 5 * max(each.noise for each in found.values())
    limit = min(1.0, max(least, float(np.quantile(pairs, 0.999)) if len(pairs) else 1.0))
    top = max(least / 5, *(each.by_layer.fillna(0).to_numpy().max() for each in found.values()))
    for (name, each), left, right in zip(found.items(), axes[::2], axes[1::2], strict=True):
        start = f"{literal(name)}\n" if name else ""
        _weights(left, each, limit)
        left.set_title(f"{start}{len(each.matrix):,} weights; noise ±{each.noise:.2f}")
        _layers(right, each, top)
        right.set_title(f"{start}by layer, less the noise")
    figure.suptitle("Correlation within and across layers")
    return figure


def _weights(ax: Axes, found: Correlations, limit: float) -> None:
    matrix = found.matrix.copy()
    np.fill_diagonal(matrix, np.nan)
    _image(ax, matrix, "RdBu_r", -limit, limit, "correlation")
    sizes = found.weights.groupby("layer", sort=False).size()
    ends = sizes.cumsum().to_numpy() - 0.5
    for end in ends[:-1] if len(ends) <= 40 else ():
        ax.axhline(end, color="0.2", linewidth=0.5)
        ax.axvline(end, color="0.2", linewidth=0.5)
    _label(ax, ends - sizes.to_numpy() / 2, list(sizes.index))


def _layers(ax: Axes, found: Correlations, top: float) -> None:
    table = found.by_layer
    values = table.to_numpy()
    _image(ax, values, "Purples", 0, top, "root mean square correlation")
    _label(ax, np.arange(len(table)), list(table.index))
    for row, column in np.argwhere(np.isfinite(values)) if len(table) <= _MAX_WRITTEN else ():
        shade = "white" if values[row, column] > 0.6 * top else "black"
        ax.text(column, row, f"{values[row, column]:.2f}", ha="center", va="center", color=shade)


def _image(ax: Axes, values: np.ndarray, colours: str, low: float, high: float, label: str) -> None:
    shades = matplotlib.colormaps[colours].with_extremes(bad="0.8")
    image = ax.imshow(values, cmap=shades, vmin=low, vmax=high, interpolation="nearest")
    ax.spines[:].set_visible(True)
    ax.figure.colorbar(image, ax=ax, label=label, shrink=0.8)


def _label(ax: Axes, places: np.ndarray, layers: list[str]) -> None:
    """As many layers as can be named without their labels touching."""
    gap, shown = np.ptp(ax.get_xlim()) / _MAX_LABELS, [0]
    for index, place in enumerate(places):
        if place - places[shown[-1]] >= gap:
            shown.append(index)
    labels = [literal(layers[index], 60) for index in shown]
    ax.set_xticks(places[shown], labels, rotation=90 if max(map(len, labels)) > 2 else 0)
    ax.set_yticks(places[shown], labels)
    ax.set(xlabel="layer", ylabel="layer")
