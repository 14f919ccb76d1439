"""Look inside a distribution, find its middle, and move one to another type or device."""

import copy
from contextlib import suppress
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch.distributions import Distribution, Independent, Transform, biject_to, constraints


def unwrap(distribution: Any, mask: Tensor | bool | None = None) -> tuple[Any, Tensor | None]:
    """Strip `to_event` and `mask`: the distribution of each element, and the mask on those."""
    masks = [] if mask is None or mask is True else [torch.as_tensor(mask)]
    while True:
        if isinstance(distribution, Independent):
            inner = (1,) * distribution.reinterpreted_batch_ndims
            masks = [each.reshape(each.shape + inner) for each in masks]
            distribution = distribution.base_dist
        elif isinstance(distribution, dist.MaskedDistribution):
            if distribution._mask is not True:
                masks.append(torch.as_tensor(distribution._mask))
            distribution = distribution.base_dist
        elif isinstance(distribution, ExpandedDistribution) and isinstance(
            distribution.base_dist, Independent | dist.MaskedDistribution
        ):
            distribution = distribution.base_dist.expand(distribution.batch_shape)
        else:
            break
    while len(masks) > 1:
        masks.append(masks.pop() & masks.pop())
    return distribution, masks[0] if masks else None


def same_but_for_ones(a: torch.Size, b: torch.Size) -> bool:
    """Whether two shapes differ only in axes of size one, so that reshaping mixes nothing up."""
    return [size for size in a if size != 1] == [size for size in b if size != 1]


def _element_support(support: constraints.Constraint) -> constraints.Constraint:
    """The constraint without its `independent` wrappers."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def is_real(support: constraints.Constraint) -> bool:
    return isinstance(_element_support(support), type(constraints.real))


def is_positive(support: constraints.Constraint) -> bool:
    """Whether each element ranges over all positive numbers, as a scale does."""
    support = _element_support(support)
    bounded_below = isinstance(support, constraints.greater_than | constraints.greater_than_eq)
    bound = getattr(support, "lower_bound", None)
    return bounded_below and not isinstance(bound, Tensor) and bound == 0


def typical_value(distribution: Any) -> Tensor | None:
    """A value near the middle, random enough to break a network's symmetries; None if discrete."""
    support, shape = distribution.support, distribution.shape()
    if support.is_discrete:
        return None
    transform = biject_to(support)
    try:
        draws = distribution.sample((15 if shape.numel() <= 10_000 else 1,))
    except NotImplementedError:  # An improper prior.
        return transform(torch.rand(transform.inverse_shape(shape)) - 0.5)
    if not is_real(support):
        # A vague prior on a scale draws values that overflow.
        return transform(transform.inv(draws).nan_to_num().median(0).values.clamp(-5, 5))
    base = unwrap(distribution)[0]
    centre = middle = draws.median(0).values
    for name in ("mode", "mean"):
        with suppress(NotImplementedError):
            centre = torch.where(getattr(base, name).isfinite(), getattr(base, name), centre)
    # At a vague prior's full scale, a layer would saturate and a fit would start far away.
    spread = min(0.3, max(shape, default=1) ** -0.5)
    offset = middle - centre
    return centre + offset * (spread / offset.abs().median()).clamp(max=1.0)


def cast(value: Any, like: Tensor) -> Any:
    """A copy of a distribution whose floating-point tensors have the type and device of `like`."""
    if isinstance(value, Tensor):
        return value.detach().to(like if value.is_floating_point() else like.device, copy=True)
    if isinstance(value, list):
        return [cast(item, like) for item in value]
    if isinstance(value, Distribution | Transform):
        value = copy.copy(value)
        vars(value).update({name: cast(item, like) for name, item in vars(value).items()})
    return value
