"""Scores from arrays. Errors are over rows, since the elements of a row are not independent."""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import logsumexp

from ..posterior.estimate import Estimate
from .blank import Blank
from .output import Output

INTERVAL = 0.9
BINS = 10
GROUPS = 10
"""Monte Carlo errors come from this many groups of consecutive draws."""


def mean_by_row(values: np.ndarray, scored: np.ndarray) -> Estimate:
    """The mean of the `scored` elements of an array shaped (row, element)."""
    if not scored.any():
        raise Blank("every target is masked")
    sums, counts = np.where(scored, values, 0).sum(1), scored.sum(1)
    mean = sums.sum() / counts.sum()
    return Estimate(mean, Estimate.of_mean((sums - mean * counts) / counts.mean()).stderr)


def coverage(output: Output, prob: float = INTERVAL) -> Estimate:
    """The share of targets inside the central interval."""
    return mean_by_row(abs(output.pit - 0.5) <= prob / 2, output.scored)


def rmse(output: Output) -> Estimate:
    return _root(mean_by_row((output.mean - output.target) ** 2, output.scored))


def accuracy(output: Output) -> Estimate:
    return mean_by_row(output.correct, output.scored)


def brier_score(output: Output) -> Estimate:
    if output.mean.ndim == 2:
        return mean_by_row((output.mean - output.target) ** 2, output.scored)
    truth = output.target[..., None] == np.arange(output.class_count)
    return mean_by_row(((output.mean - truth) ** 2).sum(-1), output.scored)


def bin_of(probs: np.ndarray, count: int = BINS) -> np.ndarray:
    return np.digitize(probs, np.arange(1, count) / count)


def calibration_error(output: Output, count: int = BINS) -> Estimate:
    """The expected calibration error: over equal bins, the mean of |frequency - probability|."""
    probs, came = output.forecasts
    bins, misses = bin_of(probs, count), came - probs
    signs = np.sign(np.bincount(bins[output.scored], misses[output.scored], count))
    return mean_by_row(signs[bins] * misses, output.scored)


def distance(output: Output, reference: Output) -> Estimate:
    """The 2-Wasserstein distance between the means' Gaussian marginals, in reference spreads.

    Its square is `sum((m - m_ref)² + (s - s_ref)²) / sum(s_ref²)` over rows, averaged over
    outputs, each of which has its own unit. Class probabilities share one. The error adds to that
    over rows the Monte Carlo error at its worst, where all rows move together.
    """
    if output.mean.size != reference.mean.size:
        raise Blank("its predictions differ in shape from the reference's")
    shape = (len(output.mean), -1)
    mean, spread = output.mean.reshape(shape), output.spread.reshape(shape)
    centre, width = reference.mean.reshape(shape), reference.spread.reshape(shape)
    squares, variances = (mean - centre) ** 2 + (spread - width) ** 2, width**2
    if reference.is_classes:
        squares, variances = squares.sum(1, keepdims=True), variances.sum(1, keepdims=True)
    varied = variances.mean(0) > 0
    if not varied.any():
        raise Blank("the reference's predictions do not vary between draws")
    squares, variances = squares[:, varied], variances[:, varied]
    ratios = squares.mean(0) / variances.mean(0)
    residuals = ((squares - ratios * variances) / variances.mean(0)).mean(1)
    value, over_rows, _ = _root(Estimate(ratios.mean(), Estimate.of_mean(residuals).stderr))
    own = float(np.mean(spread**2) / np.mean(width**2)) / output.effective_draws
    over_draws = math.sqrt(own + (1 + value**2 / 2) / reference.effective_draws)
    return Estimate(value, 0.0 if output is reference else math.hypot(over_rows, over_draws))


def importance_bound(log_ratios: np.ndarray) -> Estimate:
    """`-log mean(p/q)` over a tenth of the draws, averaged over the tenths (Burda et al., 2016)."""
    groups = np.array_split(log_ratios, min(GROUPS, len(log_ratios)))
    bounds = [math.log(len(group)) - logsumexp(-group) for group in groups]
    return Estimate.of_mean(np.array(bounds), is_bound=True)


def mean_error(draws: np.ndarray, reference: np.ndarray) -> Estimate:
    """The root mean square, over elements, of the mean's error in reference spreads."""
    return _jackknife(
        lambda own, other: (own.mean(0) - other.mean(0)) / other.std(0, ddof=1), draws, reference
    )


def spread_ratio(draws: np.ndarray, reference: np.ndarray) -> Estimate:
    """The root mean square, over elements, of the standard deviation over the reference's."""
    return _jackknife(
        lambda own, other: own.std(0, ddof=1) / other.std(0, ddof=1), draws, reference
    )


def _jackknife(
    elements: Callable[[np.ndarray, np.ndarray], np.ndarray],
    draws: np.ndarray,
    reference: np.ndarray,
) -> Estimate:
    """The root mean square of `elements`, with an error from leaving out each group of draws."""
    if draws.shape[1] != reference.shape[1]:
        raise Blank("the site differs in shape from the reference's")
    if min(len(draws), len(reference)) < GROUPS:
        raise Blank(f"a site's mean and spread need at least {GROUPS} draws")
    varied = np.ptp(reference, axis=0) > 0
    if not varied.any():
        raise Blank("the site does not vary between the reference's draws")

    def without(group: int) -> float:
        kept = (
            each[np.arange(len(each)) * GROUPS // len(each) != group][:, varied]
            for each in (draws, reference)
        )
        return math.sqrt(np.mean(elements(*kept) ** 2))

    spread = float(np.std([without(group) for group in range(GROUPS)]))
    return Estimate(without(-1), spread * math.sqrt(GROUPS - 1))


def _root(square: Estimate) -> Estimate:
    root = math.sqrt(square.value)
    return Estimate(root, square.stderr / (2 * root) if root else 0.0)
