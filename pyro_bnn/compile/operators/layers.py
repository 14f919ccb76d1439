"""Convolution, pooling, normalisation and attention."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from .reductions import safe_softmax, softmax
from .table import operator
from .windows import convolve, count_patches, first_largest, fold, suits_slices


def _per_axis(values: int | Sequence[int], count: int) -> tuple[int, ...]:
    values = (values,) if isinstance(values, int) else tuple(values)
    return values * count if len(values) == 1 else values


def _per_channel(vector: Array, x: Array) -> Array:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def _padded(x: Array, value: float, margins: Sequence[tuple[int, ...]]) -> Array:
    """Pad the last axes before, after and between, with the rows last as `windows` has them."""
    if not any(map(any, margins)):
        return x
    none = [(0, 0, 0)]
    config: Any = none * (x.ndim - len(margins) - 1) + list(margins) + none
    return jnp.moveaxis(lax.pad(jnp.moveaxis(x, 0, -1), jnp.asarray(value, x.dtype), config), -1, 0)


@operator("convolution", takes_like=True)
def convolution(
    like: ShapeDtypeStruct,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Array:
    count = x.ndim - 2
    stride, padding, dilation, output_padding = (
        _per_axis(values, count) for values in (stride, padding, dilation, output_padding)
    )
    if transposed:
        kernel = weight.shape[2:]
        weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(weight.reshape(-1, *weight.shape[2:]), range(2, x.ndim))
        edges = [d * (k - 1) - p for d, k, p in zip(dilation, kernel, padding, strict=True)]
        pads = [(edge, edge + extra) for edge, extra in zip(edges, output_padding, strict=True)]
        strides, spread = (1,) * count, stride
    else:
        pads, strides, spread = [(p, p) for p in padding], stride, (1,) * count
    if suits_slices(weight.shape[2:]):
        patches = count_patches(like.shape, weight.shape, x.shape[1])
        margins = [(*pad, gap - 1) for pad, gap in zip(pads, spread, strict=True)]
        x = _padded(x, 0.0, margins)
        result = convolve(x, weight, groups, patches, strides, dilation)
    else:
        result = lax.conv_general_dilated(
            x, weight, strides, pads, spread, dilation, feature_group_count=groups
        )
    return result if bias is None else result + _per_channel(bias, result)


def _pool(
    x: Array,
    like: ShapeDtypeStruct,
    start: float,
    combine: Callable[..., Array],
    *window: tuple[int, ...],
) -> Array:
    """Reduce windows of `(kernel, stride, padding, dilation)`, padded to give torch's shape."""
    kernel, stride, _, dilation = window
    lead = x.ndim - len(kernel)
    pads = [
        (p, (wanted - 1) * s + d * (k - 1) + 1 - size - p)
        for size, wanted, k, s, p, d in zip(x.shape[lead:], like.shape[lead:], *window, strict=True)
    ]
    x = _padded(x, start, [(*p, 0) for p in pads])
    if suits_slices(kernel):
        return fold(x, first_largest if combine is lax.max else combine, kernel, stride, dilation)
    if max(dilation) > 1:  # JAX cannot differentiate these windows, so lay them side by side.
        for axis, (k, s, d) in enumerate(zip(kernel, stride, dilation, strict=True), lead):
            positions = np.add.outer(s * np.arange(like.shape[axis]), d * np.arange(k))
            x = x.take(positions.reshape(-1), axis)
        stride = kernel
    ones = (1,) * lead
    return lax.reduce_window(x, start, combine, ones + kernel, ones + stride, "VALID")


def max_pool(
    count: int,
    like: ShapeDtypeStruct,
    x: Array,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Array:
    window = (_per_axis(v, count) for v in (kernel, stride or kernel, padding, dilation))
    return _pool(x, like, -np.inf, lax.max, *window)


def average_pool(
    count: int,
    like: ShapeDtypeStruct,
    x: Array,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    kernel, stride, padding, one, zero = (
        _per_axis(v, count) for v in (kernel, stride or kernel, padding, 1, 0)
    )
    total = _pool(x, like, 0.0, lax.add, kernel, stride, padding, one)
    if divisor_override:
        return total / divisor_override
    counted = jnp.pad(
        jnp.ones((1, *x.shape[-count:]), x.dtype),
        [(0, 0), *((p, p) for p in padding)],
        constant_values=count_include_pad,
    )
    spatial = ShapeDtypeStruct((1, *like.shape[-count:]), like.dtype)
    return total / _pool(counted, spatial, 0.0, lax.add, kernel, stride, zero, one)


for _count in (2, 3):
    operator(f"max_pool{_count}d_with_indices", takes_like=True)(partial(max_pool, _count))
    operator(f"avg_pool{_count}d", takes_like=True)(partial(average_pool, _count))


def _cells(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each cell of an adaptive pooling starts and ends."""
    cell = np.arange(count)
    return cell * size // count, -(-(cell + 1) * size // count)


@operator("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(x: Array, sizes: Sequence[int]) -> Array:
    # From the last axis backwards, a tie goes to the first element, as in torch.
    for axis, wanted in zip(range(x.ndim - 1, 0, -1), reversed(sizes), strict=False):
        starts, ends = _cells(x.shape[axis], wanted)
        positions = np.minimum(starts[:, None] + np.arange(max(ends - starts)), ends[:, None] - 1)
        cells = x.take(positions, axis)
        best = cells.argmax(axis + 1, keepdims=True)
        x = jnp.take_along_axis(cells, best, axis + 1).squeeze(axis + 1)
    return x


@operator("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average_pool(x: Array, sizes: Sequence[int]) -> Array:
    for axis, wanted in enumerate(sizes, x.ndim - len(sizes)):
        starts, ends = _cells(x.shape[axis], wanted)
        position = np.arange(x.shape[axis])[:, None]
        inside = (position >= starts) & (position < ends)
        weights = jnp.asarray(inside / inside.sum(0), x.dtype)
        x = jnp.moveaxis(jnp.moveaxis(x, axis, -1) @ weights, -1, axis)
    return x


def _standardise(x: Array, axes: Sequence[int], eps: float) -> Array:
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(axes, keepdims=True) + eps)


def _affine_by_channel(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * _per_channel(weight, x)
    return x if bias is None else x + _per_channel(bias, x)


@operator("native_layer_norm")
def layer_norm(x: Array, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Array:
    x = _standardise(x, tuple(range(-len(shape), 0)), eps)
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@operator("native_group_norm")
def group_norm(
    x: Array, weight: Any, bias: Any, rows: int, channels: int, area: int, groups: int, eps: float
) -> Array:
    standard = _standardise(x.reshape(rows, groups, -1), (2,), eps)
    return _affine_by_channel(standard.reshape(x.shape), weight, bias)


@operator("native_batch_norm")
def batch_norm(
    x: Array,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Array:
    if training:
        x = _standardise(x, (0, *range(2, x.ndim)), eps)
    else:
        x = (x - _per_channel(mean, x)) * lax.rsqrt(_per_channel(variance, x) + eps)
    return _affine_by_channel(x, weight, bias)


@operator("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    query: Array,
    key: Array,
    value: Array,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Array | None = None,
    scale: float | None = None,
) -> Array:
    if dropout_p:
        raise NotImplementedError("dropout inside a fused attention kernel")
    key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if attn_mask is not None:
        scores = scores + attn_mask
    if is_causal:
        scores = jnp.where(jnp.tri(query.shape[-2], key.shape[-2], dtype=bool), scores, -jnp.inf)
    return (softmax if attn_mask is None else safe_softmax)(scores, -1) @ value


@operator("_scaled_dot_product_efficient_attention")
def gpu_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Array:
    return attention(query, key, value, dropout_p, is_causal, bias, scale)
