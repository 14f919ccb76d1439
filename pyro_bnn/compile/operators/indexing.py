"""Slices, gathers and scatters.

Where torch raises for an index out of range, these read NaN, so the fault shows in the loss.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .table import operator


def _along(x: Array, dim: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * (dim % x.ndim) + (index,)


def _each(x: Array, dim: int, index: Array) -> tuple[Any, ...]:
    """The full index of each element that `gather` or `scatter` touches."""
    grids = list(jnp.indices(index.shape, sparse=True))
    grids[dim] = index
    return tuple(grids)


def _tuple(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@operator("slice")
def slice_(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, dim)


@operator("select")
def select(x: Array, dim: int, index: int) -> Array:
    return lax.index_in_dim(x, index, dim % x.ndim, keepdims=False)


@operator("index", "_unsafe_index")
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    return x.at[_tuple(indices)].get(mode="fill")


@operator("index_select")
def index_select(x: Array, dim: int, index: Array) -> Array:
    return x.at[_along(x, dim, index.reshape(-1))].get(mode="fill", wrap_negative_indices=False)


@operator("embedding")
def embedding(
    weight: Array,
    indices: Array,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    if scale_grad_by_freq:
        raise NotImplementedError("it scales gradients by the frequency of each index")
    rows = weight.at[indices].get(mode="fill", wrap_negative_indices=False)
    if padding_idx < 0:
        return rows
    return jnp.where((indices == padding_idx)[..., None], lax.stop_gradient(rows), rows)


@operator("gather")
def gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    return x.at[_each(x, dim, index)].get(mode="fill", wrap_negative_indices=False)


def _source(src: Any, index: Array) -> Any:
    return src[tuple(map(slice, index.shape))] if jnp.ndim(src) else src


@operator("scatter")
def scatter(x: Array, dim: int, index: Array, src: Any) -> Array:
    return x.at[_each(x, dim, index)].set(_source(src, index))


@operator("scatter_add")
def scatter_add(x: Array, dim: int, index: Array, src: Array) -> Array:
    return x.at[_each(x, dim, index)].add(_source(src, index))


@operator("index_add")
def index_add(x: Array, dim: int, index: Array, source: Array, alpha: float = 1) -> Array:
    return x.at[_along(x, dim, index)].add(alpha * source)


@operator("index_put")
def index_put(
    x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False
) -> Array:
    *skipped, mask = indices
    if mask is not None and mask.dtype == bool and all(index is None for index in skipped):
        after = x.ndim - len(skipped) - mask.ndim
        mask = mask.reshape(mask.shape + (1,) * after)
        if values.ndim > after and values.size > 1:  # One value for each selected element.
            selected = (*x.shape[: len(skipped)], values.shape[-after - 1])
            values = jnp.broadcast_to(values, selected + x.shape[x.ndim - after :])
            order = jnp.maximum(jnp.cumsum(mask.reshape(-1)) - 1, 0)
            values = jnp.take(values, order, -after - 1, mode="clip").reshape(x.shape)
        return jnp.where(mask, x + values if accumulate else values, x)
    target = x.at[_tuple(indices)]
    return target.add(values) if accumulate else target.set(values)
