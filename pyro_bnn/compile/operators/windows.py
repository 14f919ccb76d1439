"""Sliding windows as slices, for a CPU.

There XLA's own convolution is tens of times slower inside a loop than outside one, and the gradient
of its pooling is slow anywhere. With the rows moved last, each slice copies long runs of memory;
XLA cancels the moves between one layer and the next.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

# Each offset along an axis is an operator to compile.
_MAX_OFFSETS = 48
CACHED_PATCHES = 3 * 2**20
"""The elements of a convolution's windows that are laid out at once. More leave the cache."""


def count_patches(result: Sequence[int], weight: Sequence[int], channels: int) -> int:
    """The elements of all windows, from the shapes of a convolution's result and weight."""
    return result[0] * math.prod(result[2:]) * channels * math.prod(weight[2:])


def suits_slices(kernel: Sequence[int]) -> bool:
    device = jax.default_device.value
    on_cpu = getattr(device, "platform", device or jax.default_backend()) == "cpu"
    return on_cpu and sum(kernel) <= _MAX_OFFSETS


def _offsets(x: Array, axis: int, size: int, stride: int, dilation: int) -> Sequence[Array]:
    """For each place in a window along `axis`, that element of every window."""
    if size == stride and dilation == 1 and x.shape[axis] % size == 0:
        tiled = x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])
        return jnp.unstack(tiled, axis=axis + 1)
    span = x.shape[axis] - dilation * (size - 1)
    starts = range(0, size * dilation, dilation)
    return [lax.slice_in_dim(x, start, start + span, stride, axis) for start in starts]


def convolve(x: Array, weight: Array, groups: int, patches: int, *window: Sequence[int]) -> Array:
    """Multiply the weights by each window of `(stride, dilation)` in the padded `x`."""
    if patches <= CACHED_PATCHES or len(x) == 1:
        return _product(x, weight, groups, *window)
    size = max(1, len(x) * CACHED_PATCHES // (4 * patches))
    size = next(each for each in range(size, 0, -1) if len(x) % each == 0)
    # The gradient lays each part's windows out again, so that memory never holds them all.
    part = jax.checkpoint(lambda rows: _product(rows, weight, groups, *window), prevent_cse=False)
    parts = lax.map(part, x.reshape(-1, size, *x.shape[1:]))
    return parts.reshape(len(x), *parts.shape[2:])


def _product(x: Array, weight: Array, groups: int, *window: Sequence[int]) -> Array:
    patches = jnp.moveaxis(x, 0, -1)[:, None]
    for axis, steps in reversed(list(enumerate(zip(weight.shape[2:], *window, strict=True), 2))):
        # Without the barrier, XLA fuses the copies of all axes into one slow loop.
        patches = patches if axis == x.ndim - 1 else lax.optimization_barrier(patches)
        patches = jnp.concatenate(_offsets(patches, axis, *steps), 1)
    places = patches.shape[2:]
    matrices = weight.reshape(groups, len(weight) // groups, -1)
    result = matrices @ patches.reshape(groups, -1, math.prod(places))
    return jnp.moveaxis(result.reshape(len(weight), *places), -1, 0)


def fold(x: Array, combine: Callable[[Array, Array], Array], *window: Sequence[int]) -> Array:
    """Combine each window of `(kernel, stride, dilation)` over the last axes, in torch's order."""
    x = jnp.moveaxis(x, 0, -1)
    axes = enumerate(zip(*window, strict=True), x.ndim - 1 - len(window[0]))
    for axis, steps in reversed(list(axes)):
        x, *others = _offsets(x, axis, *steps)
        for other in others:
            x = combine(x, other)
    return jnp.moveaxis(x, -1, 0)


def first_largest(a: Array, b: Array) -> Array:
    """`maximum`, but with the gradient of a tie going to `a` alone, as in torch's pooling."""
    return jnp.where((b > a) | jnp.isnan(b), b, a)
