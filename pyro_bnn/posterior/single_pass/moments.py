"""An uncertain tensor, and the linear operations that all rules are made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .blocks import Correlated
from .chain import Chain, Step, independent_units


@dataclass(frozen=True)
class Moments:
    """What a pass knows of one tensor. Parts that nothing reads are later pruned from its graph."""

    mean: Tensor
    variance: Tensor
    units: int | None = None
    """The axis, counted from the end, that holds a layer's units."""
    covariance: Tensor | None = None
    """Between those units, on two last axes that follow the others."""
    shared: bool = False
    """Whether elements share errors other than between units, as positions do a layer's weights."""
    probes: Tensor | None = None
    """Its changes under a few fixed changes of the weights, which show what is shared."""
    place: tuple[Correlated, Tensor] | None = None
    """For correlated weights, their block and where in it each element is."""
    chain: Chain | None = None
    """The steps from correlated weights to the units on the last axis; read it by `chain_of`."""


Value = Moments | Tensor
Slope = Tensor | float


def mean_of(value: Any) -> Any:
    return value.mean if isinstance(value, Moments) else value


def chain_of(value: Value) -> Chain | None:
    """A rule that sets the variance and does not extend the chain ends it."""
    chain = value.chain if isinstance(value, Moments) else None
    return chain if chain and chain.variance is value.variance else None  # type: ignore[union-attr]


def chained(result: Moments, value: Moments, back: Step) -> Moments:
    """`result` as the next step of any chain that `value` has."""
    chain = chain_of(value)
    return replace(result, chain=Chain(result.variance, [(chain, back)], [])) if chain else result


def by_column(slope: Slope, like: Tensor) -> Step:
    """Multiplies a matrix's columns by the slopes of the units of `like`."""
    if isinstance(slope, float):
        return lambda matrix: times(matrix, slope)
    return lambda matrix: matrix * slope.expand(like.shape)[..., None, :].to(matrix)


def widened(x: Tensor) -> Tensor:
    """In at least single precision."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def over_probes(linear: Callable[..., Tensor], *values: Moments) -> Tensor | None:
    """Apply a linear function to each probe."""
    if values[0].probes is None:
        return None
    probes: list[Any] = [value.probes for value in values]
    if len(probes[0]) == 1:
        return linear(*(each[0] for each in probes))[None]
    return torch.vmap(linear)(*probes)


def total(parts: Sequence[Any]) -> Any:
    """The sum of those that are not None."""
    given = [part for part in parts if part is not None]
    return sum(given[1:], given[0]) if given else None


def times(tensor: Any, slope: Slope) -> Any:
    return tensor if isinstance(slope, float) and slope == 1 else tensor * slope


def with_diagonal(covariance: Tensor, diagonal: Tensor) -> Tensor:
    return covariance + (diagonal - covariance.diagonal(0, -2, -1)).diag_embed()


def combine(mean: Tensor, terms: Sequence[tuple[Moments, Slope]]) -> Moments:
    """The tensor with this `mean` whose error is the sum of independent errors times slopes."""
    shape = mean.shape
    parts = [times(value.variance, slope * slope).to(mean).expand(shape) for value, slope in terms]
    values = [value for value, _ in terms]
    ranked = sorted(values, key=lambda value: value.covariance is None)
    axes = (v.units for v in ranked if v.units and v.mean.shape[v.units] == shape[v.units])
    units = next(axes, None)

    def between(value: Moments, slope: Slope, variance: Tensor, axis: int) -> Tensor:
        slopes = (torch.ones_like(mean) * slope).movedim(axis, -1)
        outer = slopes[..., :, None] * slopes[..., None, :]
        if value.mean.dim() < -axis or value.mean.shape[axis] == 1:  # All units get one error.
            return value.variance.expand(shape).movedim(axis, -1)[..., None] * outer
        if value.covariance is None or value.units != axis:
            return variance.movedim(axis, -1).diag_embed()
        if isinstance(slope, float):
            return times(value.covariance, slope**2).expand(outer.shape)
        return value.covariance * outer

    covariance = None
    if units is not None and ranked[0].covariance is not None and ranked[0].units == units:
        pairs = zip(terms, parts, strict=True)
        covariance = total([between(*term, part, units) for term, part in pairs]).to(mean)

    def linear(*changes: Tensor) -> Tensor:
        pairs = zip(changes, terms, strict=True)
        return total([times(change, slope) for change, (_, slope) in pairs]).to(mean).expand(shape)

    shared = any(value.shared for value in values)
    result = Moments(mean, total(parts), units, covariance, shared, over_probes(linear, *values))
    links, own = [], []
    for (value, slope), part in zip(terms, parts, strict=True):
        if (chain := chain_of(value)) and value.mean.shape == shape:
            links.append((chain, by_column(slope, mean)))
        else:
            own.append(independent_units(part))
    return replace(result, chain=Chain(result.variance, links, own)) if links else result


def with_variance(value: Moments, variance: Tensor) -> Moments:
    """The same covariances between units, around other variances."""
    covariance = value.covariance
    if covariance is not None and value.units is not None:
        covariance = with_diagonal(covariance, variance.movedim(value.units, -1))
    return replace(value, variance=variance, covariance=covariance)


def scaled(value: Moments, factor: Slope) -> Moments:
    """Multiply the variance by a `factor` that is the same for all units."""
    covariance = value.covariance
    if covariance is not None and value.units is not None:
        wide = factor if isinstance(factor, float) else factor.movedim(value.units, -1)[..., None]
        covariance = times(covariance, wide)
    result = replace(value, variance=times(value.variance, factor), covariance=covariance)
    return chained(result, value, lambda matrix: by_column(factor**0.5, value.mean)(matrix))
