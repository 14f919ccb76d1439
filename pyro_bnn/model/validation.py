"""Checks on one eager run, which compiled code cannot make."""

import math

import torch
from pyro.distributions.util import broadcast_shape
from torch import Tensor

from ..distributions.tools import unwrap
from .sites import Message, is_deterministic, is_factor


class DataError(ValueError):
    """The data cannot have come from the model."""


def require_scorable(msg: Message) -> None:
    """Refuse an observation that would broadcast against its distribution, or lie outside it."""
    if not msg["is_observed"] or is_deterministic(msg) or is_factor(msg):
        return
    name, value, fn = msg["name"], msg["value"], msg["fn"]
    if not isinstance(value, Tensor):
        raise TypeError(f"the site {name!r} observes a {type(value).__name__}, not a tensor")
    shape = tuple(fn.batch_shape + fn.event_shape)
    mismatch = (
        f"the site {name!r} observes shape {tuple(value.shape)} under a distribution of shape "
        f"{shape}"
    )
    try:
        joint = broadcast_shape(shape, value.shape)
    except ValueError:
        raise ValueError(mismatch) from None
    if math.prod(joint) > value.numel() > 1:
        raise ValueError(
            f"{mismatch}, so it would score {math.prod(joint)} terms for {value.numel()} values; "
            "give the mean and the observations one shape"
        )
    distribution, mask = unwrap(fn, msg["mask"])
    try:
        support = distribution.support
    except NotImplementedError:
        return
    if support is None or torch.distributions.constraints.is_dependent(support):
        return
    # A value that is not finite is reported by the fit, with the step that met it.
    outside = ~support.check(value.where(value.isfinite(), 0)) & _finite(value, support.event_dim)
    if (outside if mask is None else outside & mask).any():
        example = value.expand(joint)[outside.expand(joint[: len(joint) - support.event_dim])][0]
        raise DataError(
            f"the site {name!r} observes {example.tolist()}, which {type(distribution).__name__} "
            f"cannot produce: its support is {support}"
        )


def _finite(value: Tensor, event_dim: int) -> Tensor:
    finite = value.isfinite()
    return finite.flatten(-event_dim).all(-1) if event_dim else finite
