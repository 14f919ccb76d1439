"""Creating, converting, reshaping, joining and splitting."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from .table import operator, operators

operators(
    diag_embed=lambda x, offset=0, dim1=-2, dim2=-1: jnp.moveaxis(
        jnp.vectorize(lambda v: jnp.diag(v, offset), signature="(n)->(m,m)")(x),
        (-2, -1),
        (dim1, dim2),
    ),
    diagonal=lambda x, offset=0, dim1=0, dim2=1: jnp.diagonal(x, offset, dim1, dim2),
    flip=jnp.flip,
    permute=jnp.transpose,
    repeat=jnp.tile,
    roll=lambda x, shifts, dims=(): jnp.roll(x, shifts, dims or None),
    stack=lambda tensors, dim=0: jnp.stack(tensors, dim),
    t=jnp.transpose,
    transpose=lambda x, dim0, dim1: jnp.swapaxes(x, dim0, dim1) if x.ndim else x,
    tril=lambda x, diagonal=0: jnp.tril(x, diagonal),
    triu=lambda x, diagonal=0: jnp.triu(x, diagonal),
    unbind=lambda x, dim=0: jnp.unstack(x, axis=dim),
)


@operator(
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("new_zeros", "zero", "zeros", "zeros_like"),
    creates=True,
)
def zeros(like: ShapeDtypeStruct, *args: Any) -> Array:
    return jnp.zeros(like.shape, like.dtype)


@operator("new_ones", "ones", "ones_like", creates=True)
def ones(like: ShapeDtypeStruct, *args: Any) -> Array:
    return jnp.ones(like.shape, like.dtype)


@operator("full", "full_like", "new_full", "scalar_tensor", creates=True)
def full(like: ShapeDtypeStruct, *args: Any) -> Array:
    return jnp.full(like.shape, args[-1], like.dtype)


@operator("arange", creates=True)
def arange(like: ShapeDtypeStruct, *bounds: float) -> Array:
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    return start + step * jnp.arange(like.shape[0])


@operator("eye", creates=True)
def eye(like: ShapeDtypeStruct, *sizes: int) -> Array:
    return jnp.eye(sizes[0], sizes[-1], dtype=like.dtype)


@operator("alias", "clone", "_to_copy", "expand", takes_like=True)
def expand(like: ShapeDtypeStruct, x: Array, *args: Any, **kwargs: Any) -> Array:
    return jnp.broadcast_to(x, like.shape)


@operator("copy", "fill", takes_like=True)
def fill(like: ShapeDtypeStruct, x: Array, value: Any, non_blocking: bool = False) -> Array:
    return jnp.broadcast_to(value, like.shape)


@operator("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", takes_like=True)
def reshape(like: ShapeDtypeStruct, x: Array, *args: Any) -> Array:
    if not all(isinstance(arg, int | tuple) for arg in args):
        raise NotImplementedError("it reinterprets the bits of a tensor")
    return x.reshape(like.shape)


@operator("cat")
def cat(tensors: Sequence[Array], dim: int = 0) -> Array:
    # torch lets an empty vector stand beside tensors of any rank.
    return jnp.concatenate([x for x in tensors if x.shape != (0,)] or tensors, dim)


@operator("split", "unsafe_split")
def split(x: Array, size: int, dim: int = 0) -> list[Array]:
    return jnp.split(x, list(range(size, x.shape[dim], size)), dim)


@operator("split_with_sizes")
def split_with_sizes(x: Array, sizes: Sequence[int], dim: int = 0) -> list[Array]:
    return jnp.split(x, np.cumsum(sizes)[:-1].tolist(), dim)


def _widths(x: Array, pad: Sequence[int]) -> list[tuple[int, int]]:
    """torch lists padding from the last dimension backwards."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs


@operator("constant_pad_nd")
def constant_pad(x: Array, pad: Sequence[int], value: float = 0) -> Array:
    return lax.pad(x, jnp.asarray(value, x.dtype), [(*pair, 0) for pair in _widths(x, pad)])


def _pad_from_within(x: Array, pad: Sequence[int], mode: str) -> Array:
    padded = jnp.pad(x, np.maximum(_widths(x, pad), 0), mode)
    return constant_pad(padded, [min(width, 0) for width in pad])


@operator("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(x: Array, pad: Sequence[int]) -> Array:
    return _pad_from_within(x, pad, "reflect")


@operator("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(x: Array, pad: Sequence[int]) -> Array:
    return _pad_from_within(x, pad, "edge")


def _positions(shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
    """Where a strided tensor's elements lie in its storage."""
    grids = np.indices(shape, sparse=True)
    positions = offset + sum(
        (g * s for g, s in zip(grids, strides, strict=True)), np.zeros((), int)
    )
    flat = positions.reshape(-1)
    if np.array_equal(flat, offset + np.arange(flat.size)):
        return slice(offset, offset + math.prod(shape))
    return flat


@operator("read_strided")
def read_strided(
    storage: Array, shape: Sequence[int], strides: Sequence[int], offset: int
) -> Array:
    return storage[_positions(shape, strides, offset)].reshape(shape)


@operator("write_strided")
def write_strided(
    storage: Array, value: Array, shape: Sequence[int], strides: Sequence[int], offset: int
) -> Array:
    return storage.at[_positions(shape, strides, offset)].set(value.reshape(-1))
