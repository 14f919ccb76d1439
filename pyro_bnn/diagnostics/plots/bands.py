"""Predictive bands, for a model whose only input is one column of numbers."""

from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes

from ..fit import INTERVAL_DRAWS, Fit
from ..rows import observed_values, over_blocks, to_numpy
from ..scores import INTERVAL
from ..study import Study
from .style import limits, some

_GRID = 150
_BEYOND = 0.15
_MAX_POINTS = 1000


class InputColumn(NamedTuple):
    """The rows to show, and a grid over them in the shape that each model takes."""

    label: str
    x: np.ndarray
    targets: dict[str, np.ndarray]
    grids: dict[Fit, np.ndarray]


def find_column(study: Study) -> InputColumn | None:
    """The fitted rows, or else the test rows, if every fit's input is one column."""
    inputs = {fit: own for fit in study.fits if (own := _input_column(fit)) is not None}
    if len(inputs) < len(study.fits):
        return None
    if study.anchor is not None:
        fit, label = study.anchor, "fitted rows"
        x = over_blocks(lambda x, _: x, fit.fitted, keywords=False)
        targets = observed_values(fit.fitted, fit.posterior.parameters)
    elif study.test is not None and isinstance(study.test[0], np.ndarray | torch.Tensor):
        fit, label = study.fits[0], "test rows"
        x, targets = to_numpy(study.test[0]), fit.targets
    else:
        return None
    low, high = x.min(), x.max()
    beyond = _BEYOND * (high - low)
    # A model may take the log or root of a positive input.
    start = low if 0 <= low <= beyond else low - beyond
    grid = np.linspace(start, high + beyond, _GRID)
    grids = {fit: grid.reshape(-1, *own.shape[1:]) for fit, own in inputs.items()}
    targets = {site: fit.by_row(site, values) for site, values in targets.items()}
    return InputColumn(label, x.ravel(), targets, grids)


def draw_bands(
    ax: Axes, column: InputColumn, fit: Fit, site: str, element: int, shade: str
) -> None:
    draws = fit.count(2 * INTERVAL_DRAWS)
    prediction = fit.posterior.predict(column.grids[fit], site=site, draws=draws, seed=fit.seed)
    curves = [*prediction.interval(INTERVAL), *prediction.function_interval(INTERVAL)]
    low, high, bottom, top, mean = (
        fit.by_row(site, curve)[:, element] for curve in (*curves, prediction.mean)
    )
    grid = column.grids[fit].ravel()
    ax.fill_between(grid, low, high, color=shade, alpha=0.15, linewidth=0)
    ax.fill_between(grid, bottom, top, color=shade, alpha=0.45, linewidth=0, zorder=2)
    ax.plot(grid, mean, color=shade, linewidth=1.3, zorder=3)
    ax.set_xlim(grid[0], grid[-1])
    if site in column.targets:
        rows, y = some(len(column.x), _MAX_POINTS), column.targets[site][:, element]
        ax.plot(column.x[rows], y[rows], ".", color="0.4", markersize=2.5, alpha=0.7, zorder=1)
        # The same scale for every fit, unless its bands would fill the panel.
        start, end = limits([y])
        start, end = start - (end - start) / 6, end + (end - start) / 6
        ax.set_ylim(limits([low, high, y]) if fit.is_prior else (start, end))


def _input_column(fit: Fit) -> torch.Tensor | None:
    """Rows of the model's input, if it is one column whose length is free."""
    if fit.dataset is None:
        x = None if fit.test is None else fit.test[0]
    else:
        x, *others = fit.dataset.data.without_targets().arguments.values()
        if fit.dataset.description.rows.entangled or any(other is not None for other in others):
            return None
    if not isinstance(x, np.ndarray | torch.Tensor):
        return None
    x = torch.as_tensor(x)
    return x if x.is_floating_point() and x.dim() > 0 and x.numel() == len(x) else None
