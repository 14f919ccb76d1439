"""The posterior of the two-weight model, drawn exactly and as each method sees it."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from ..inference.nuts import nuts
from ..inference.svi import svi
from ..posterior.base import Posterior
from ..runtime import progress_bar, require_count, resolve_seed
from .problems import two_weight
from .quadrature import two_weight_density, two_weight_free_energy

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MASSES = (0.99, 0.9, 0.5)
"""The share of the posterior inside each contour."""
_SHADES = ("#d5e6f2", "#8fbddb", "#2b83ba")
_DRAW_COLOUR = "#d55e00"
_DRAWS = 1000
_POINTS = 601


def plot_two_weight(
    guides: Mapping[str, Callable[[Any], Any]],
    *,
    sizes: Sequence[int] = (50, 500, 5000),
    truths: Sequence[tuple[float, float]] = ((0.0, 0.0), (1.0, 2.0)),
    seed: int | None = None,
    progress: bool | None = None,
) -> "Figure":
    """A column for each truth and size; a row for the exact density, for NUTS and for each guide.

    A method's draws lie over the exact contours, and a guide's panel gives its variational gap.

    Args:
        guides: From a label to a factory `model -> guide`. Each is fitted by `svi` at its defaults.
        sizes: The numbers of rows. Each data set is the start of the largest.
        truths: The true `(a, b)`; by default one on the singular set and one off it.
    """
    from ..diagnostics.plots.style import literal, panels  # This imports matplotlib.

    seed, sizes = resolve_seed(seed), [require_count("each size", size) for size in sizes]
    if not isinstance(guides, Mapping) or not all(map(callable, guides.values())):
        raise TypeError(
            'guides must be a dict of factories, such as {"mean-field": guides.MeanField}'
        )
    if not (sizes and len(truths)) or np.shape(truths)[1:] != (2,):
        raise ValueError(f"the plot needs sizes and pairs (a, b), not {sizes} and {truths!r}")
    cases = list(product(truths, sizes))
    labels = ["exact", "NUTS", *guides]
    figure, axes = panels(len(labels) * len(cases), len(cases), (2.1, 1.9))
    limit = max(4.0, float(np.abs(truths).max()) + 2)
    grid = np.linspace(-limit, limit, _POINTS)
    with progress_bar("contours", len(cases), progress) as bar:
        for index, ((a, b), size) in enumerate(cases):
            problem, column = two_weight(a=a, b=b), axes[index :: len(cases)]
            model = problem.model
            x, y = (part[:size] for part in problem.data(max(sizes), seed=seed))
            density = two_weight_density(x, y, grid, grid).numpy()
            for ax in column:
                _draw_exact(ax, grid, density, (a, b))
            free_energy = two_weight_free_energy(x, y)
            for ax, factory in zip(column[2:], guides.values(), strict=True):
                fit = svi(model, factory(model), x, y, seed=seed, progress=False)
                gap = fit.free_energy(seed=seed, progress=False).value - free_energy
                _draw_fit(ax, fit, f"gap {gap:.2f}", seed)
            # At the usual target, trajectories diverge in the narrow arms.
            fit = nuts(model, x, y, target_accept=0.99, seed=seed, progress=False)
            _draw_fit(column[1], fit, "", seed)
            kind = "regular" if a * b else "singular"
            column[0].set_title(f"{kind}: a = {a:g}, b = {b:g}\nn = {size:,}", fontsize="medium")
            column[-1].set_xlabel("a")
            bar.update()
    for ax, label in zip(axes[:: len(cases)], labels, strict=True):
        ax.set_ylabel(f"{literal(label, 22)}\nb")
    for ax in axes:
        ax.label_outer()
    _add_legend(figure)
    return figure


def contour_levels(density: np.ndarray) -> np.ndarray:
    """The heights above which an even grid holds each of `MASSES`."""
    heights = np.sort(density, axis=None)[::-1]
    return heights[np.searchsorted(np.cumsum(heights), np.multiply(MASSES, heights.sum()))]


def _draw_exact(
    ax: "Axes", grid: np.ndarray, density: np.ndarray, truth: tuple[float, float]
) -> None:
    ax.contourf(grid, grid, density, [*contour_levels(density), 2 * density.max()], colors=_SHADES)
    ax.plot(*truth, "k+", markersize=5, markeredgewidth=0.7, zorder=3)
    ax.set(xlim=grid[[0, -1]], ylim=grid[[0, -1]])


def _draw_fit(ax: "Axes", fit: Posterior, note: str, seed: int) -> None:
    from ..diagnostics.plots.style import WARNING

    draws = fit.sample(_DRAWS, seed=seed)
    a, b = (draws[name].reshape(-1).numpy() for name in "ab")
    ax.scatter(a, b, s=1.5, color=_DRAW_COLOUR, alpha=0.5, linewidths=0)
    failed = fit.diagnostics.converged is False
    ax.annotate(
        f"NOT CONVERGED\n{note}" if failed else note,
        (0.03, 0.97),
        xycoords="axes fraction",
        va="top",
        fontsize="small",
        color=WARNING if failed else "black",
    )


def _add_legend(figure: "Figure") -> None:
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    from ..diagnostics.plots.style import legend

    handles = [
        *(Patch(color=shade) for shade in _SHADES),
        Line2D([], [], color=_DRAW_COLOUR, marker=".", linestyle=""),
        Line2D([], [], color="black", marker="+", linestyle=""),
    ]
    legend(figure, handles, [*(f"exact {mass:.0%}" for mass in MASSES), "draws", "truth"])
