"""Panels for a classifier's uncertainty, and the plots that a comparison makes of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from .. import selective
from ..blank import Blank
from ..classes import Score, uncertainty
from ..fit import Fit
from ..output import Output
from ..study import Study
from .calibration import scored_outputs
from .style import (
    WARNING,
    colour,
    columns_for,
    fit_legend,
    legend,
    literal,
    panels,
    some,
    target_label,
    title,
)

Groups = dict[str, np.ndarray]
"""From a key of `STYLES` to the uncertainty of its cases."""

RISK_TITLE = "Error among the answers, as the least certain are withheld"
LABELS = {
    "entropy": "entropy (nats)",
    "mutual_information": "mutual information (nats)",
    "confidence": "1 - probability of the likeliest class",
}
_FILLED: dict[str, Any] = {"facecolor": "0.3", "alpha": 0.5, "fill": True}
STYLES: dict[str, dict[str, Any]] = {
    "right": _FILLED,
    "in distribution": _FILLED,
    "wrong": {"edgecolor": WARNING, "hatch": "////", "fill": False},
    "out of distribution": {"edgecolor": "black", "linewidth": 1.5, "fill": False},
}
_MAX_SITES = 3
_MAX_POINTS = 1000
_BINS = 25


def draw_risk(ax: Axes, output: Output, shade: Any) -> None:
    curve = selective.risk_coverage(output)
    shown = some(len(curve.risk), _MAX_POINTS)
    marker = "o" if len(shown) < 20 else ""
    ax.plot(curve.coverage[shown], curve.risk[shown], color=shade, linewidth=1.3, marker=marker)
    # The first few answers give a wild rate, which must not flatten the rest.
    lines = [np.asarray(line.get_xydata()) for line in ax.lines]
    settled = [line[line[:, 0] >= 0.05, 1] for line in lines]
    top = 1.1 * max(risks.max() for risks in settled) or 0.01
    ax.set(xlabel="share of targets answered", ylabel="error among them")
    ax.set(xlim=(0, 1.02), ylim=(-0.02 * top, top))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))


def groups_of(inside: np.ndarray, output: Output | None, outside: np.ndarray | None) -> Groups:
    groups = {"in distribution": inside.ravel()}
    if output is not None:
        right = output.correct
        groups = {"right": inside[output.scored & right], "wrong": inside[output.scored & ~right]}
    if outside is not None:
        groups["out of distribution"] = outside.ravel()
    return {name: values[np.isfinite(values)] for name, values in groups.items()}


def draw_histograms(
    axes: Sequence[Axes], found: Sequence[Groups], shades: Sequence[Any], label: str
) -> None:
    """A panel for each entry of `found`. Each group's shares add up to one."""
    for ax in axes[1:]:
        ax.sharey(axes[0])
    for ax, groups, shade in zip(axes, found, shades, strict=True):
        # Methods differ in mutual information by orders of magnitude, so each has its own bins.
        top = max(values.max(initial=0) for values in groups.values())
        edges = np.linspace(0, top or 1, _BINS + 1)
        for name, values in groups.items():
            if len(values):
                style = STYLES[name] | ({"facecolor": shade} if STYLES[name]["fill"] else {})
                ax.stairs(np.histogram(values.clip(0), edges)[0] / len(values), edges, **style)
        ax.set(xlabel=label, ylabel="share of the group")
        ax.locator_params(axis="x", nbins=5)


def group_legend(figure: Figure, groups: Groups) -> None:
    legend(figure, [Patch(**STYLES[name]) for name in groups], list(groups))


def risk_coverage(study: Study, table: pd.DataFrame) -> Figure:
    sites = _class_sites(study)
    figure, axes = panels(len(sites), _MAX_SITES, (4.6, 3.4))
    shown: set[Fit] = set()
    for site, ax in zip(sites, axes, strict=True):
        for fit, output in scored_outputs(study, site).items():
            draw_risk(ax, output, colour(study, fit))
            shown.add(fit)
        ax.set_title(literal(target_label(study, site)))
    figure.suptitle(RISK_TITLE)
    fit_legend(figure, study, (fit for fit in study.fits if fit in shown))
    return figure


def histograms(study: Study, table: pd.DataFrame) -> Figure:
    """For the first site of classes: a panel for each fit and score."""
    site = _class_sites(study)[0]
    outputs = scored_outputs(study, site)
    scores: list[Score] = ["entropy", "mutual_information"]
    columns = len(outputs) if len(outputs) <= 4 else columns_for(len(outputs))
    slots = -(-len(outputs) // columns) * columns
    figure, axes = panels(2 * slots, columns if len(outputs) > 1 else 2, (3.4, 2.6))
    for score, own in zip(scores, (axes[:slots], axes[slots:]), strict=True):
        found = [_groups(fit, site, output, score) for fit, output in outputs.items()]
        shades = [colour(study, fit) for fit in outputs]
        draw_histograms(own[: len(found)], found, shades, LABELS[score])
        for ax, fit in zip(own, outputs, strict=False):
            title(ax, fit)
        for unused in own[len(found) :]:
            unused.set_axis_off()
    figure.suptitle(f"Uncertainty about {literal(target_label(study, site))} on the test rows")
    group_legend(figure, found[0])
    return figure


def _groups(fit: Fit, site: str, output: Output, score: Score) -> Groups:
    inside = uncertainty(fit.prediction(site), score, per_element=True)
    if fit.ood is None:
        return groups_of(inside, output, None)
    return groups_of(inside, output, uncertainty(fit.strange(site), score, per_element=True))


def _class_sites(study: Study) -> list[str]:
    sites = [site for site, is_classes in study.outputs.items() if is_classes]
    if study.test is None or not sites:
        raise Blank("it needs test rows of classes")
    return sites[:_MAX_SITES]
