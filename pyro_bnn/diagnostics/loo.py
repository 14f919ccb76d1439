"""Pareto-smoothed importance sampling (Vehtari et al., 2024), through ArviZ."""

from typing import NamedTuple

import numpy as np
from arviz_stats.base import array_stats
from scipy.special import logsumexp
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
    elpd = logsumexp(log_weights + log_likelihood, 1) - logsumexp(log_weights, 1)
    pareto_k = np.zeros_like(elpd)
    varied = np.ptp(log_weights, axis=1) > _FLAT
    if varied.any():
        elpd[varied], pareto_k[varied] = _arviz_loo(log_likelihood[varied, None], log_ratios)
    # The fit fails where one weight is so large that the others underflow.
    return Loo(elpd, np.where(np.isnan(pareto_k), np.inf, pareto_k))


def _arviz_loo(by_chain: np.ndarray, log_ratios: np.ndarray | None) -> tuple[np.ndarray, ...]:
    try:
        with np.errstate(all="ignore"):
            if log_ratios is None:
                return array_stats.loo(by_chain)[:2]
            log_q = np.broadcast_to(log_ratios, by_chain.shape)
            return array_stats.loo_approximate_posterior(by_chain, 0 * log_q, log_q)[:2]
    except ValueError as error:
        raise Blank(f"the draws repeat too much for Pareto smoothing ({error})") from error
