"""Pareto-smoothed importance sampling (Vehtari et al., 2024).

ArviZ smooths one row at a time, which takes minutes for 100,000. The tests hold this against it.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import exprel, softmax
from torch import Tensor

from .blank import Blank
from .rows import to_numpy

MAX_PARETO_K = 0.7
MIN_DRAWS = 100
_FLAT = 0.05
"""Log weights within this range have no tail to fit, and are used as they are."""
_BLOCK_ROWS = 500


class Loo(NamedTuple):
    """Each row's log density given the others, and the Pareto k of its weights."""

    elpd: np.ndarray
    pareto_k: np.ndarray


def psis_loo(log_likelihood: Tensor, log_ratios: np.ndarray | None) -> Loo:
    """From a log likelihood shaped (row, draw).

    For the draws of a guide, `log_ratios` is `log q - log p`, which corrects the weights
    (Magnusson et al., 2019).
    """
    parts = [_smooth(to_numpy(block), log_ratios) for block in log_likelihood.split(_BLOCK_ROWS)]
    return Loo(*map(np.concatenate, zip(*parts, strict=True)))


def importance_k(log_ratios: np.ndarray) -> float:
    """The Pareto k of p/q (Yao et al., 2018): the weights when no row is left out."""
    return float(_smooth(np.zeros((1, len(log_ratios))), log_ratios).pareto_k[0])


def _smooth(log_likelihood: np.ndarray, log_ratios: np.ndarray | None) -> Loo:
    if log_likelihood.shape[1] < MIN_DRAWS:
        raise Blank(f"Pareto smoothing needs at least {MIN_DRAWS} draws")
    log_weights = -log_likelihood - (0 if log_ratios is None else log_ratios)
    if not np.isfinite(log_weights).all():
        raise Blank("some draws have a log density that is not finite")
    log_weights -= log_weights.max(1, keepdims=True)
    pareto_k, varied = np.zeros(len(log_weights)), log_weights.min(1) < -_FLAT
    with np.errstate(all="ignore"):
        log_weights[varied], pareto_k[varied] = _with_pareto_tails(log_weights[varied])
    return Loo(_log_sum(log_weights + log_likelihood) - _log_sum(log_weights), pareto_k)


def _with_pareto_tails(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Put the quantiles of a fitted tail in place of each row's largest weights, which end at 1."""
    draws = log_weights.shape[1]
    size, rows = min(draws // 5, math.isqrt(9 * draws)), np.arange(len(log_weights))[:, None]
    order = log_weights.argsort(1)[:, -size - 1 :]
    threshold, tail = np.hsplit(log_weights[rows, order], [1])
    if (tail[:, 0] == 0).any():
        raise Blank("the draws repeat too much for Pareto smoothing")
    k, scale = _fit_pareto(np.exp(tail) - np.exp(threshold))
    # The quantiles of an exponential distribution, which k then stretches.
    plain = -np.log1p(-(np.arange(size) + 0.5) / size)
    smooth = np.log(np.exp(threshold) + scale * plain * exprel(k * plain)).clip(max=0)
    # The fit fails where one weight is so large that the others underflow.
    fitted = np.isfinite(k) & (scale > 0)
    log_weights[rows, order[:, 1:]] = np.where(fitted, smooth, tail)
    return log_weights, np.where(fitted, k, np.inf)[:, 0]


def _fit_pareto(excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each sorted row's shape and scale, as columns (Zhang and Stephens, 2009).

    Their ratio is averaged over a grid, by its profile likelihood. The shape is then drawn towards
    a half, as if by ten more values.
    """

    def shape_at(ratios: np.ndarray) -> np.ndarray:
        return np.log1p(ratios[:, :, None] * excess[:, None]).mean(2)

    size = excess.shape[1]
    points, quartile = 30 + math.isqrt(size), excess[:, [(size + 2) // 4 - 1]]
    grid = (np.sqrt(points / (np.arange(points) + 0.5)) - 1) / (3 * quartile) - 1 / excess[:, -1:]
    shapes = shape_at(grid)
    ratio = (grid * softmax(size * (np.log(grid / shapes) - shapes), 1)).sum(1, keepdims=True)
    shape = shape_at(ratio)
    return (size * shape + 5) / (size + 10), shape / ratio


def _log_sum(logs: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logs).logsumexp(1).numpy()
