"""What the estimators of the learning coefficient share: the likelihood, its power, and errors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..model.dataset import load_dataset
from ..model.description import Description
from ..model.parameters import Parameters
from ..model.snapshot import snapshot
from ..posterior.estimate import Estimate


def describe_likelihood(model: Callable[..., Any], x: Any, y: Any, seed: int) -> Description:
    """Describe a copy of the model, which must have a fixed set of weights and rows given them."""
    (model,) = snapshot(model)
    dataset, parameters = load_dataset(model, x, y, Parameters(), seed)
    description = dataset.description
    description.require_targets()
    description.require_continuous("a learning coefficient")
    parameters.require_none("a tempered run")
    if description.row_latents:
        raise ValueError(
            f"the site {description.row_latents[0]!r} has a latent value for each row, but the "
            "theory needs the likelihood of a fixed set of weights; integrate that site out"
        )
    if description.rows.count < 3:
        raise ValueError(
            "the likelihood is raised to the power 1 / log(rows), which needs an observed site "
            f"with at least 3 independent rows, not {description.rows.count}"
        )
    return description


def likelihood_sites(description: Description) -> set[str]:
    """Every observed site, and each factor with rows. Other factors are part of the prior."""
    return {*description.of_kind("observed"), *description.scored_axes}


def inverse_temperature(description: Description) -> float:
    return 1 / math.log(description.rows.count)


def chain_mean(draws: np.ndarray) -> Estimate:
    """The mean of values shaped (chain, draw), with an error that counts their autocorrelation."""
    from arviz_stats.base import array_stats

    return Estimate(float(draws.mean()), float(array_stats.mcse(draws, method="mean")))
