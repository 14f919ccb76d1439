"""Traces and ranks of each run of chains."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from arviz_plots import plot_trace
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.stats import rankdata

from ..blank import Blank, refusal_as_blank
from ..fit import Fit
from ..rows import to_numpy
from ..study import Study
from .arviz import draw_with
from .quantities import Quantities, invariant, named, weights
from .style import GUIDE_LINE, colour, each_fit, legend, literal, panels, title

_MAX_QUANTITIES = 7
_MIN_DRAWS = 8
_BINS = 10
_VISUALS = {"title": False, "xlabel": False, "ticklabels": False, "trace": {"width": 0.6}}


def traces(study: Study, table: pd.DataFrame) -> Figure:
    """Two columns a run, and a row a quantity."""
    runs = [f for f in study.fits if f.is_nuts or f.posterior.chains > 1]
    runs = [fit for fit in runs if not fit.is_ensemble]
    found = each_fit(runs, lambda fit: _by_chain(study, fit), "no posterior has chains")
    rows, chains = max(map(len, found.values())), max(fit.posterior.chains for fit in found)
    width = 2 * len(found)
    figure, axes = panels(rows * width, width, (4.2, 1.45))
    for index, (fit, own) in enumerate(found.items()):
        left, right = axes[2 * index :: width], axes[2 * index + 1 :: width]
        for unused in left[len(own) :] + right[len(own) :]:
            unused.set_axis_off()
        left, right, draws = left[: len(own)], right[: len(own)], list(own.values())
        shades = _tints(colour(study, fit), chains)[: fit.posterior.chains]
        draw_with(plot_trace, left, draws, shades, visuals=_VISUALS)
        for trace, ranks, (label, each) in zip(left, right, own.items(), strict=True):
            trace.set_ylabel(literal(label, 19))
            _ranks(ranks, each, shades)
        title(left[0], fit)
        right[0].set_title("ranks (flat if the chains mix)")
        left[-1].set_xlabel("draw (thinned if there are many)")
        halves = "each half of the chain" if fit.posterior.chains == 1 else "each chain"
        right[-1].set_xlabel(f"rank among all draws, for {halves}")
    figure.align_ylabels()
    key = colour(study, next(iter(found))) if len(found) == 1 else "0.2"
    handles = [Line2D([], [], color=shade, linewidth=3) for shade in _tints(key, chains)]
    legend(figure, handles, [f"chain {chain}" for chain in range(chains)])
    return figure


def _tints(shade: Any, count: int) -> list[str]:
    """A chain has its fit's colour, and each is paler than the last."""
    full = np.array(to_rgb(shade))
    return [to_hex(tuple(full + (1 - full) * white)) for white in np.linspace(0, 0.72, count)]


def _by_chain(study: Study, fit: Fit) -> Quantities:
    found: Quantities = {}
    with suppress(Blank), refusal_as_blank():
        rows = fit.posterior.log_likelihood(draws=fit.kept_draws, seed=fit.seed)
        found["log likelihood"] = to_numpy(rows.sum(-1)).ravel()
    found |= invariant(study, fit) | named(study, fit)
    usable = [
        (label, draws.reshape(fit.posterior.chains, -1))
        for label, draws in (found or weights(fit)).items()
        if np.isfinite(draws).all() and len(draws) >= _MIN_DRAWS * fit.posterior.chains
    ]
    if not usable:
        raise Blank
    return dict(usable[:_MAX_QUANTITIES])


def _ranks(ax: Axes, draws: np.ndarray, shades: list[str]) -> None:
    """A histogram of ranks for each chain (Vehtari et al., 2021).

    ArviZ 0.8's `plot_rank` rescales each chain's ranks, so it draws a chain that is stuck below
    the others as if it were ideal.
    """
    if len(draws) == 1:
        draws, shades = draws[0, : draws.size // 2 * 2].reshape(2, -1), shades * 2
    ranks = (rankdata(draws).reshape(draws.shape) - 0.5) / draws.size
    edges = np.linspace(0, 1, _BINS + 1)
    for chain, shade in zip(ranks, shades, strict=True):
        ax.stairs(np.histogram(chain, edges, density=True)[0], edges, color=shade, baseline=None)
    ax.axhline(1, **GUIDE_LINE)
    ax.set(xlim=(0, 1), ylim=(-0.1, max(ax.get_ylim()[1], 2)))
