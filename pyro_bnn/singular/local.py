"""The local learning coefficient of a trained network (Lau et al., 2023)."""

from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..distributions.tools import is_positive, same_but_for_ones
from ..guides import Guide
from ..inference.svi import FitError, svi
from ..model.description import Description
from ..model.sites import Message, ScaleSites
from ..posterior.estimate import Estimate
from ..runtime import derive_seed, require_count, require_positive, resolve_seed
from .tempering import (
    chain_mean,
    describe_likelihood,
    inverse_temperature,
    likelihood_sites,
)

BATCH_SIZE = 256
MIN_STEPS = 10_000
# The loss is averaged in blocks, lest the noise of minibatches hide its slow autocorrelation.
_BLOCKS = 200


@torch.inference_mode(False)
def local_learning_coefficient(
    model: Callable[..., Any],
    x: Any = None,
    y: Any = None,
    *,
    weights: Mapping[str, Any] | None = None,
    tether: float = 1.0,
    steps: int = 50_000,
    batch_size: int | None = None,
    seed: int | None = None,
    progress: bool | None = None,
) -> Estimate:
    """β (E[L] - L(w*)), where L is the total negative log likelihood and β = 1/log n.

    The mean is under the density `exp(-β L(w) - tether * |w - w*|² / 2)`, in unconstrained space,
    from one chain of stochastic gradient Langevin dynamics. The model's prior plays no part.

    Args:
        model: A `BNN` around a trained network, or a Pyro model.
        x: The inputs, or a `DataLoader` of inputs and targets.
        y: The targets.
        weights: w*, by site; by default a `BNN`'s own. It must be a minimum of L. A scale that has
            no value, such as that of the noise, is first fitted with the weights held still.
        tether: The precision of the Gaussian that holds the chain near w*.
        steps: The length of the chain, whose first fifth is dropped.
        batch_size: Rows a step; by default 256, or all where the rows cannot be scored apart.

    Raises:
        RuntimeError: The chain diverged, did not settle, or found that w* is no minimum.
    """
    from .langevin import langevin  # This imports JAX.

    seed, steps = resolve_seed(seed), require_count("steps", steps, minimum=MIN_STEPS)
    require_positive("tether", tether)
    description = describe_likelihood(model, x, y, seed)
    if batch_size is None and not isinstance(x, DataLoader) and description.obstacle is None:
        batch_size = BATCH_SIZE
    shared: dict[str, Any] = {"batch_size": batch_size, "progress": progress}
    names, beta = likelihood_sites(description), inverse_temperature(description)
    flat = ScaleSites(description.sites.keys() - names, 0.0)(description.model)
    centre, scales = _centre(description, weights)
    if scales:
        guide = _Offsets(flat, centre, scales)
        fit = svi(flat, guide, x, y, steps=2000, lr=0.05, seed=derive_seed(seed, 0), **shared)
        centre |= {name: fit.sample(1, seed=seed)[name][0] for name in scales}
    excess = _less_centre(flat, centre, names, description.rows.count * description.row_cost)
    optimizer = langevin(beta, float(tether), derive_seed(seed, 1))
    guide = _Offsets(excess, centre, centre)
    try:
        chain = svi(excess, guide, x, y, steps=steps, optimizer=optimizer, seed=seed, **shared)
    except FitError as error:
        raise RuntimeError(
            f"the chain's loss was not finite at step {error.step}; check that the data are "
            "finite, or raise tether to keep the chain nearer the weights"
        ) from error
    assert chain.history is not None
    return _settled_mean(beta * chain.history["fit"].to_numpy(float)[steps // 5 :])


def _centre(
    description: Description, weights: Mapping[str, Any] | None
) -> tuple[dict[str, Tensor], list[str]]:
    """A value for each latent site, and the names of the scales whose value is only a guess."""
    if not isinstance(weights, Mapping | None):
        raise TypeError(f"weights must be a dict from site to value, not {type(weights).__name__}")
    weights = weights or {}
    description.require_sites(weights)
    latents = description.latents
    unknown = [n for n, site in latents.items() if n not in weights and site.start is site.typical]
    for name in unknown:
        if not is_positive(latents[name].support):
            raise ValueError(f"the site {name!r} has no trained value: pass it in weights=")
    centre = {}
    for name, site in latents.items():
        value, shape = torch.as_tensor(weights.get(name, site.start)).detach(), site.start.shape
        if not same_but_for_ones(value.shape, shape):
            raise ValueError(
                f"the weights of {name!r} must have shape {tuple(shape)}, not {tuple(value.shape)}"
            )
        centre[name] = value = value.reshape(shape).to(site.start)
        if not (value.isfinite().all() and site.support.check(value).all()):
            raise ValueError(f"the weights of {name!r} are not finite, or lie outside its support")
    return centre, unknown


def _settled_mean(excess: np.ndarray) -> Estimate:
    blocks = excess[len(excess) % _BLOCKS :].reshape(_BLOCKS, -1).mean(1)
    estimate = chain_mean(blocks[None])
    first, second = (chain_mean(half[None]) for half in np.split(blocks, 2))
    if estimate.value < -2 * estimate.stderr:
        raise RuntimeError(
            f"the chain found a lower loss than that of the weights (the estimate is {estimate}), "
            "so they are no minimum; train them further on these rows"
        )
    drift, slack = abs(second.value - first.value), 0.1 * max(estimate.value, 1)
    steady = drift <= max(slack, 3 * np.hypot(first.stderr, second.stderr))
    if not (steady and estimate.stderr <= slack):
        raise RuntimeError(
            f"the chain has not settled: its halves give {first} and {second}. Raise steps or "
            "batch_size, or raise tether to measure a smaller neighbourhood"
        )
    return estimate


class _Offsets(Guide):
    """A point mass at `centre`, with a learned offset for each of the sites `free`."""

    def __init__(
        self, model: Callable[..., Any], centre: Mapping[str, Tensor], free: Collection[str]
    ) -> None:
        super().__init__(model)
        self.centre, self.free = dict(centre), list(free)

    def setup(self, description: Description) -> None:
        self.origins = {name: self.unconstrain(name, self.centre[name]) for name in self.sites}
        self.offsets = nn.ParameterList(torch.zeros_like(self.origins[name]) for name in self.free)

    def draw(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        moved = {n: self.origins[n] + d for n, d in zip(self.free, self.offsets, strict=True)}
        return {name: self.emit(name, value) for name, value in (self.origins | moved).items()}


def _less_centre(
    model: Callable[..., Any], centre: Mapping[str, Tensor], names: Collection[str], size: int
) -> Callable[..., Any]:
    """The model, less its log likelihood at `centre` on the same rows, whose noise then cancels.

    The difference carries the rounding of two sums of about `size` terms. A constant of that size,
    which is no part of the fit, has the compiler's check allow for it.
    """
    constant = next(iter(centre.values())).new_tensor(-size)

    @wraps(model, updated=())
    def excess(*args: Any, **kwargs: Any) -> None:
        model(*args, **kwargs)
        pyro.factor("size of the loss", constant)
        with _Subtracted(centre, names):
            model(*args, **kwargs)

    return excess


class _Subtracted(pyro.poutine.messenger.Messenger):
    """Shows only the sites `names`, renamed and with the opposite sign, at the values `centre`."""

    def __init__(self, centre: Mapping[str, Tensor], names: Collection[str]) -> None:
        super().__init__()
        self.centre, self.names = centre, names

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.names:
            msg["name"], msg["scale"] = f"{msg['name']} at the weights", -msg["scale"]
        else:
            msg["value"], msg["stop"] = self.centre.get(msg["name"], msg["value"]), True
