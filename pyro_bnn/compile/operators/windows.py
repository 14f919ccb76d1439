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
_MAX_PATCHES = 2**27


def suits_slices(kernel: Sequence[int], patches: int = 0) -> bool:
    """`patches` counts the elements of all windows, if they are to be held at once."""
    device = jax.config.jax_default_device
    on_cpu = getattr(device, "platform", device or jax.default_backend()) == "cpu"
    return on_cpu and sum(kernel) <= _MAX_OFFSETS and patches <= _MAX_PATCHES


def _offsets(x: Array, axis: int, size: int, stride: int, dilation: int) -> Sequence[Array]:
    """For each place in a window along `axis`, that element of every window."""
    if size == stride and dilation == 1 and x.shape[axis] % size == 0:
        tiled = x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])
        return jnp.unstack(tiled, axis=axis + 1)
    span = x.shape[axis] - dilation * (size - 1)
    starts = range(0, size * dilation, dilation)
    return [lax.slice_in_dim(x, start, start + span, stride, axis) for start in starts]


def convolve(x: Array, weight: Array, groups: int, *window: Sequence[int]) -> Array:
    """One product of the weights with all windows of `(stride, dilation)` in the padded `x`."""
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
