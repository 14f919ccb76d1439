"""One scale on the variance of the network's outputs, fitted to held-out rows."""

import math
from dataclasses import replace

import numpy as np

from ..prediction import log_predictive
from .prediction import scoring
from .predictor import Passes

_GRID = np.linspace(math.log(1e-6), math.log(1e4), 11)
# Where the rows barely tell scales apart, chance would pick one that wipes out the variance.
_PRIOR_SPREAD = math.log(10)


def fit_scale(passes: Passes) -> float:
    """The scale with the best log predictive density, under a weak log-normal prior around 1."""
    from scipy.optimize import minimize_scalar

    runs, outputs = scoring(passes, 256, 0), passes.outputs()

    def loss(log_scale: float) -> float:
        scaled = [each.scaled(math.exp(log_scale)) for each in outputs]
        trial = replace(runs, outputs=lambda _: scaled, integrated="rows")
        value = (log_scale / _PRIOR_SPREAD) ** 2 / 2
        value -= float(log_predictive(trial, [passes.site]).double().sum())
        return value if math.isfinite(value) else math.inf

    losses = np.array([loss(point) for point in _GRID])
    if not np.isfinite(losses).any():
        raise ValueError("the rows have no finite log density, so there is nothing to calibrate on")
    best = int(losses.argmin())
    bounds = _GRID[max(best - 1, 0)], _GRID[min(best + 1, len(_GRID) - 1)]
    found = minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": 0.01})
    return math.exp(found.x if found.fun <= losses[best] else _GRID[best])
