"""Whether stated probabilities come true on the test rows."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .. import scores
from ..blank import Blank
from ..fit import Fit
from ..output import Output
from ..study import Study
from .style import GUIDE_LINE, colour, each_fit, fit_legend, literal, panels, target_label

_MAX_SITES = 4
_MIN_IN_BIN = 5
_EDGES = np.linspace(0, 1, scores.BINS + 1)


def calibration(study: Study, table: pd.DataFrame) -> Figure:
    sites = list(study.outputs)[:_MAX_SITES]
    if study.test is None or not sites:
        raise Blank("it needs test rows")
    figure, axes = panels(2 * len(sites), 2, (4.2, 3.4))
    shown: set[Fit] = set()
    for site, curve, histogram in zip(sites, axes[::2], axes[1::2], strict=True):
        outputs = scored_outputs(study, site)
        shown.update(outputs)
        draw = draw_reliability if study.outputs[site] else _coverage
        for fit, output in outputs.items():
            draw(curve, histogram, output, colour(study, fit))
        finish(curve, histogram)
        curve.set_title(literal(target_label(study, site)))
    figure.suptitle("Calibration on the test rows: dashed is ideal, ± one standard error")
    fit_legend(figure, study, (fit for fit in study.fits if fit in shown))
    return figure


def finish(curve: Axes, histogram: Axes) -> None:
    curve.plot([0, 1], [0, 1], **GUIDE_LINE)
    histogram.set(xlim=(0, 1), ylim=(0, None))


def scored_outputs(study: Study, site: str) -> dict[Fit, Output]:
    def read(fit: Fit) -> Output:
        output = fit.output(site)
        if output.is_classes != study.outputs[site] or not output.scored.any():
            raise Blank
        return output

    return each_fit(study.fits, read, "every target is masked")


def _coverage(curve: Axes, histogram: Axes, output: Output, shade: str) -> None:
    levels = np.linspace(0, 1, 21)
    share, error = np.array([scores.coverage(output, level)[:2] for level in levels]).T
    curve.plot(levels, share, color=shade, linewidth=1.3)
    curve.fill_between(levels, share - error, share + error, color=shade, alpha=0.15, linewidth=0)
    curve.set(xlabel="probability of the central interval", ylabel="share of targets inside it")
    density = np.histogram(output.pit[output.scored].clip(0, 1), _EDGES, density=True)[0]
    histogram.stairs(density, _EDGES, color=shade, linewidth=1.3, baseline=None)
    histogram.axhline(1, **GUIDE_LINE)
    histogram.set(xlabel="predictive probability below the target", ylabel="density")


def draw_reliability(curve: Axes, histogram: Axes, output: Output, shade: str) -> None:
    probs, came = (each[output.scored] for each in output.forecasts)
    bins = scores.bin_of(probs)
    counts = np.bincount(bins, minlength=scores.BINS)
    full = counts >= _MIN_IN_BIN
    stated, share = (np.bincount(bins, v, scores.BINS)[full] / counts[full] for v in (probs, came))
    smoothed = (share * counts[full] + 1) / (counts[full] + 2)  # A share of 0 or 1 has an error.
    error = np.sqrt(smoothed * (1 - smoothed) / counts[full])
    bars = [np.minimum(error, share), np.minimum(error, 1 - share)]
    curve.errorbar(stated, share, bars, fmt="o-", color=shade, markersize=3.5, elinewidth=0.6)
    event = "of the likeliest class" if output.mean.ndim == 3 else "of a 1"
    curve.set(xlabel=f"probability {event}", ylabel=f"frequency {event}")
    histogram.stairs(counts, _EDGES, color=shade, linewidth=1.3, baseline=None)
    histogram.set(xlabel=f"probability {event}", ylabel="targets")
