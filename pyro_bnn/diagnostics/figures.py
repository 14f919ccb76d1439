"""Plots to call on their own. Each returns a matplotlib `Figure` that pyplot does not know of.

Where a function takes predictions or posteriors, it takes one, or a dict from name to each.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ..posterior.base import Posterior
from ..posterior.prediction import Prediction
from ..runtime import resolve_seed
from .blank import blank_as_refusal
from .classes import Score, require_classes, uncertainty, with_targets
from .correlation import Correlations, correlations
from .plots import classes
from .plots.calibration import draw_reliability, finish
from .plots.correlation import draw_correlations
from .plots.style import columns_for, legend, literal, panels, shades, styled
from .signal import signal_propagation

__all__ = ["correlation", "reliability", "risk_coverage", "signal", "uncertainty_histogram"]

T = TypeVar("T")
Predictions = Prediction | Mapping[str, Prediction]


@styled()
@blank_as_refusal()
def reliability(predictions: Predictions, y: Any) -> Figure:
    """How often stated probabilities come true, beside how often each is stated."""
    named = _named(predictions)
    figure, (curve, histogram) = panels(2, 2, (4.2, 3.4))
    for prediction, shade in zip(named.values(), shades(len(named)), strict=True):
        draw_reliability(curve, histogram, with_targets(prediction, y), shade)
    finish(curve, histogram)
    figure.suptitle("Reliability: dashed is ideal, ± one standard error")
    _name_lines(figure, list(named))
    return figure


@styled()
@blank_as_refusal()
def risk_coverage(predictions: Predictions, y: Any) -> Figure:
    """The error among answered targets, against the share that is answered."""
    named = _named(predictions)
    figure, (ax,) = panels(1, 1, (6.0, 3.4))
    for prediction, shade in zip(named.values(), shades(len(named)), strict=True):
        classes.draw_risk(ax, with_targets(prediction, y), shade)
    figure.suptitle(classes.RISK_TITLE)
    _name_lines(figure, list(named))
    return figure


@styled()
@blank_as_refusal()
def uncertainty_histogram(
    predictions: Predictions,
    y: Any = None,
    *,
    ood: Predictions | None = None,
    score: Score = "entropy",
) -> Figure:
    """The uncertainty of each target, in a panel for each prediction.

    Args:
        y: The targets, which part right answers from wrong ones.
        ood: The predictions at inputs from outside the training distribution, by the same names.
        score: `"entropy"`, `"mutual_information"`, or `"confidence"`.
    """
    named, strange = _named(predictions), {} if ood is None else _named(ood)
    if strange and strange.keys() != named.keys():
        raise ValueError("ood must be like predictions: one of them, or a dict of the same names")
    for prediction in (*named.values(), *strange.values()):
        require_classes(prediction)
    found = [
        classes.groups_of(
            uncertainty(prediction, score, per_element=True),
            None if y is None else with_targets(prediction, y),
            uncertainty(strange[name], score, per_element=True) if strange else None,
        )
        for name, prediction in named.items()
    ]
    size = (3.4, 2.8) if len(named) > 1 else (6.0, 3.4)
    figure, axes = panels(len(named), columns_for(len(named)), size)
    classes.draw_histograms(axes, found, shades(len(named)), classes.LABELS[score])
    for ax, name in zip(axes, named, strict=True):
        ax.set_title(literal(name, 36))
    figure.suptitle("Uncertainty of the predictions")
    classes.group_legend(figure, found[0])
    return figure


@styled()
def correlation(
    posteriors: Posterior | Correlations | Mapping[str, Posterior | Correlations],
    *,
    sites: Iterable[str] | None = None,
    per_layer: int | None = None,
    draws: int | None = None,
    seed: int | None = None,
    progress: bool | None = None,
) -> Figure:
    """The correlation within and across layers. The options are those of `correlations`."""
    options: dict[str, Any] = {
        "sites": sites if sites is None or isinstance(sites, str) else list(sites),
        "per_layer": per_layer,
        "draws": draws,
        "seed": resolve_seed(seed),
        "progress": progress,
    }
    named: dict[str, Any] = _named(posteriors)
    return draw_correlations(
        {
            name: each if isinstance(each, Correlations) else correlations(each, **options)
            for name, each in named.items()
        }
    )


@styled()
def signal(
    posteriors: Posterior | Mapping[str, Posterior],
    x: Any,
    *,
    draws: int = 20,
    seed: int | None = None,
) -> Figure:
    """The variance of each layer's output, predicted and measured as by `signal_propagation`."""
    named, seed = _named(posteriors), resolve_seed(seed)
    figure, (ax,) = panels(1, 1, (6.0, 3.4))
    colours = shades(len(named))
    for posterior, colour in zip(named.values(), colours, strict=True):
        table = signal_propagation(posterior, x, draws=draws, seed=seed)
        layers = range(1, len(table) + 1)
        ax.plot(layers, table["predicted"], color=colour, linewidth=1)
        ax.plot(layers, table["measured"], "o", color=colour, markersize=3.5)
    ax.set(xlabel="layer", ylabel="variance of the layer's output", yscale="log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.suptitle("Signal propagation: lines are predicted, dots measured")
    _name_lines(figure, list(named))
    return figure


def _named(given: T | Mapping[str, T]) -> dict[str, T]:
    if not isinstance(given, Mapping):
        return {"": given}
    if not given:
        raise ValueError("the dict is empty: there is nothing to plot")
    return {str(name): each for name, each in given.items()}


def _name_lines(figure: Figure, names: list[str]) -> None:
    if any(names):
        legend(figure, [Line2D([], [], color=c, linewidth=3) for c in shades(len(names))], names)
