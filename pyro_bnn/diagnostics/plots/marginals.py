"""Each fit's draws over the reference's, one quantity at a time and in pairs."""

from itertools import combinations

import numpy as np
import pandas as pd
from arviz_plots import plot_dist
from matplotlib.figure import Figure

from ..blank import Blank
from ..fit import Fit
from ..study import Study
from .arviz import draw_with
from .quantities import Quantities, invariant, named, weights
from .style import colour, columns_for, fit_legend, limits, literal, panels, some

_PAIRS = 4
_MAX_POINTS = 500
_TAIL = 0.002
_HIDDEN = dict.fromkeys(
    ("credible_interval", "point_estimate", "point_estimate_text", "title"), False
)


def marginals(study: Study, table: pd.DataFrame) -> Figure:
    labels, found = _quantities(study)
    figure, axes = panels(len(labels), columns_for(len(labels)), (3.4, 2.1))
    for fit, own in found.items():
        shade = colour(study, fit)
        shown = {ax: own[label] for ax, label in zip(axes, labels, strict=True) if label in own}
        spread = {ax: draws for ax, draws in shown.items() if _varies(draws)}
        for ax in shown.keys() - spread.keys():
            ax.axvline(shown[ax][0], color=shade)
        if spread:
            line = {"color": shade, "width": 1.4}
            # Silverman's rule gives no width where most draws are equal, as under dropout.
            bunched = any(np.ptp(np.quantile(each, [0.25, 0.75])) == 0 for each in spread.values())
            draw_with(
                plot_dist,
                list(spread),
                [draws[None] for draws in spread.values()],
                kind="kde",
                visuals=_HIDDEN | {"dist": line},
                stats={"dist": {"bw": "scott" if bunched else "silverman"}},
            )
    for ax, label in zip(axes, labels, strict=True):
        ax.set(xlabel=literal(label), xlim=_range(found, label), ylim=(0, None), yticks=[])
        ax.locator_params(axis="x", nbins=5)
    figure.suptitle(_heading(study, "Marginal densities"))
    fit_legend(figure, study, found)
    return figure


def pairs(study: Study, table: pd.DataFrame) -> Figure:
    """A row for each fit, over the reference."""
    labels, found = _quantities(study)
    if len(labels) < 2:
        raise Blank("there is only one quantity to show")
    neighbours = sorted(combinations(range(len(labels)), 2), key=lambda pair: pair[1] - pair[0])
    neighbours = neighbours[: max(len(labels) - 1, 3)]
    chosen = [[labels[i] for i in neighbours[index]] for index in some(len(neighbours), _PAIRS)]
    beneath = [fit for fit in found if fit is study.reference]
    fits = [fit for fit in found if fit not in beneath] or beneath
    columns = len(chosen) if len(chosen) > 1 else columns_for(len(fits))
    figure, axes = panels(len(fits) * len(chosen), columns, (2.8, 2.4))
    remaining = iter(axes)
    for fit in fits:
        for (x, y), ax in zip(chosen, remaining, strict=False):
            for layer in dict.fromkeys([*beneath, fit]):
                if x in found[layer] and y in found[layer]:
                    kept = some(len(found[layer][x]), _MAX_POINTS)
                    points = found[layer][x][kept], found[layer][y][kept]
                    alpha = 0.5 if layer is fit else 0.3
                    size = 5 if any(map(_varies, points)) else 40
                    ax.scatter(*points, size, color=colour(study, layer), alpha=alpha, linewidth=0)
            ax.set(xlabel=literal(x, 30), ylabel=literal(y, 26))
            ax.locator_params(nbins=4)
            if not fit.is_prior:
                ax.set(xlim=_range(found, x), ylim=_range(found, y))
    figure.suptitle(_heading(study, "Pairs of draws, fit by fit"))
    fit_legend(figure, study, found)
    return figure


def _quantities(study: Study) -> tuple[list[str], dict[Fit, Quantities]]:
    """The labels to show, which are the reference's or else the first fit's, and their draws."""
    found = {}
    for fit in study.reference_first:
        own = named(study, fit) if study.sites else invariant(study, fit) | weights(fit)
        found[fit] = {label: draws for label, draws in own.items() if np.isfinite(draws).all()}
    leader = found[study.anchor] if study.anchor is not None else {}
    labels = list(leader or next((own for own in found.values() if own), {}))
    if not labels:
        raise Blank("no site has finite draws")
    return labels, {fit: own for fit, own in found.items() if own.keys() & set(labels)}


def _heading(study: Study, text: str) -> str:
    caveat = "(a network's symmetries can move weights, but not predictions)"
    return text if study.sites else f"{text}\n{caveat}"


def _varies(draws: np.ndarray) -> bool:
    return bool(np.ptp(draws) > 1e-6 * np.abs(draws).max())


def _range(found: dict[Fit, Quantities], label: str) -> tuple[float, float]:
    """A prior would dwarf the rest, so it sets the range only when alone."""
    having = [fit for fit, own in found.items() if label in own]
    fits = [fit for fit in having if not fit.is_prior] or having
    return limits((found[fit][label] for fit in fits), _TAIL)
