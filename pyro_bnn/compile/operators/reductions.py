"""Sums, extremes, moments, scans and sorting."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .elementwise import absolute
from .table import operator, operators

Dims = int | Sequence[int] | None


def _axes(x: Array, dim: Dims) -> Any:
    """For torch, no dimensions mean all of them, and a scalar has a dimension 0."""
    return None if x.ndim == 0 or dim == () else dim


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
        return function(x, axis=_axes(x, dim), keepdims=keepdim)

    return reduce


def _extreme(of_all: Callable[..., Array], position: Callable[..., Array]) -> Callable[..., Any]:
    def extreme(x: Array, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return of_all(x)
        if x.ndim == 0:
            return x, 0
        index = position(x, axis=dim, keepdims=True)
        results = jnp.take_along_axis(x, index, dim), index
        return results if keepdim else [part.squeeze(dim) for part in results]

    return extreme


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def softmax(x: Array, axis: Any) -> Array:
    """With a gradient that needs only the result."""
    return jax.nn.softmax(x, axis)


@softmax.defjvp
def _softmax_change(axis: Any, values: Any, changes: Any) -> tuple[Array, Array]:
    y, (change,) = softmax(values[0], axis), changes
    return y, y * (change - (y * change).sum(axis, keepdims=True))


operators(
    all=_reduction(jnp.all),
    amax=_reduction(jnp.max),
    amin=_reduction(jnp.min),
    any=_reduction(jnp.any),
    argmax=_reduction(jnp.argmax),
    argmin=_reduction(jnp.argmin),
    cumprod=lambda x, dim: jnp.cumprod(x, _axes(x, dim)).reshape(x.shape),
    cumsum=lambda x, dim: jnp.cumsum(x, _axes(x, dim)).reshape(x.shape),
    logcumsumexp=lambda x, dim: lax.cumlogsumexp(x, dim % x.ndim) if x.ndim else x,
    logsumexp=_reduction(jax.nn.logsumexp),
    max=_extreme(jnp.max, jnp.argmax),
    mean=_reduction(jnp.mean),
    min=_extreme(jnp.min, jnp.argmin),
    prod=_reduction(jnp.prod),
    sum=_reduction(jnp.sum),
    _log_softmax=lambda x, dim, half_to_float: jax.nn.log_softmax(x, _axes(x, dim)),
    _softmax=lambda x, dim, half_to_float: softmax(x, _axes(x, dim)),
)


@operator("_safe_softmax")
def safe_softmax(x: Array, dim: int, dtype: Any = None) -> Array:
    """Zero where everything is masked."""
    masked = jnp.all(jnp.isneginf(x), dim, keepdims=True)
    return jnp.where(masked, 0, softmax(jnp.where(masked, 0, x), dim))


@operator("var")
def var(x: Array, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> Array:
    ddof = 1 if correction is None else correction
    return jnp.var(x, _axes(x, dim), ddof=ddof, keepdims=keepdim)


@operator("std")
def std(*args: Any, **kwargs: Any) -> Array:
    return _power(var(*args, **kwargs), 0.5)


def _power(x: Array, exponent: float) -> Array:
    """With torch's zero gradient at zero."""
    return jnp.where(x == 0, 0 if exponent > 0 else jnp.inf, jnp.where(x == 0, 1, x) ** exponent)


@operator("linalg_vector_norm", "norm")
def vector_norm(x: Array, ord: Any = 2, dim: Dims = None, keepdim: bool = False) -> Array:
    ord = 2 if ord is None else ord
    size, axes = absolute(x), _axes(x, dim)
    if ord == 0:
        return jnp.sum(x != 0, axes, keepdims=keepdim)
    if math.isinf(ord):
        return (jnp.max if ord > 0 else jnp.min)(size, axes, keepdims=keepdim)
    return _power(
        jnp.sum(size**ord if ord >= 1 else _power(size, ord), axes, keepdims=keepdim), 1 / ord
    )


@operator("sort")
def sort(x: Array, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    index = jnp.argsort(x, dim, descending=descending)
    return jnp.take_along_axis(x, index, dim), index


@operator("topk")
def topk(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return [lax.slice_in_dim(part, 0, k, axis=dim) for part in sort(x, dim, largest)]
