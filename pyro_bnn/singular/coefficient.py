"""WBIC and the learning coefficient, by NUTS on the tempered posterior (Watanabe, 2013)."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..inference.nuts import nuts
from ..model.blockwise import split_total, whole_total
from ..model.sites import Message, ScaleSites
from ..posterior.estimate import Estimate
from ..posterior.evaluation import concatenate
from ..posterior.vectorise import Tensors
from ..runtime import resolve_seed
from .tempering import (
    chain_mean,
    describe_likelihood,
    inverse_temperature,
    likelihood_sites,
)

# Longer steps diverge near singularities, and longer paths only wander along flat directions.
_NUTS: dict[str, Any] = {"target_accept": 0.95, "max_tree_depth": 8}


def wbic(
    model: Callable[..., Any],
    x: Any = None,
    y: Any = None,
    *,
    seed: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Estimate:
    """The mean of the total negative log likelihood L, with the likelihood raised to β = 1/log n.

    It follows the free energy to within a term of order √log n, in singular models too. The error
    is the sampler's, and leaves that term out. `options` go to `nuts`.

    Raises:
        RuntimeError: NUTS did not converge.
    """
    losses, beta = _tempered_losses(model, x, y, resolve_seed(seed), progress, options)
    return chain_mean(losses / beta)


def learning_coefficient(
    model: Callable[..., Any],
    x: Any = None,
    y: Any = None,
    *,
    seed: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Estimate:
    """The real log canonical threshold λ, as β² Var(L) under the posterior of `wbic`.

    That is the slope of E[L] ≈ min L + λ/β against 1/β. The error is the sampler's on these rows;
    the estimate also varies between data sets, and is biased at small n. `options` go to `nuts`.

    Raises:
        RuntimeError: NUTS did not converge.
    """
    losses, _ = _tempered_losses(model, x, y, resolve_seed(seed), progress, options)
    return chain_mean((losses - losses.mean()) ** 2)


def _tempered_losses(
    model: Callable[..., Any],
    x: Any,
    y: Any,
    seed: int,
    progress: bool | None,
    options: dict[str, Any],
) -> tuple[np.ndarray, float]:
    """βL at each draw, shaped (chain, draw), and β."""
    description = describe_likelihood(model, x, y, seed)
    names, beta = likelihood_sites(description), inverse_temperature(description)
    tempered = ScaleSites(names, beta)(description.model)
    posterior = nuts(tempered, x, y, seed=seed, progress=progress, **(_NUTS | options))
    if not posterior.diagnostics.converged:
        raise RuntimeError(
            f"there is no estimate, as the tempered run is {posterior.diagnostics.verdict}. "
            "Options of nuts such as warmup=, draws= and max_tree_depth= can be passed here"
        )

    def read(sites: dict[str, Message]) -> Tensors:
        return split_total(description, {name: sites[name] for name in names})

    blocks = map(concatenate, posterior.evaluation(draws=None, seed=seed).blocks(read))
    return posterior.by_chain(-whole_total(blocks)).cpu().numpy(), beta
