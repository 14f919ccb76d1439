"""Devices, arrays and compiler settings of JAX, with its global state left as it was."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from .blas import one_blas_thread
from .graph import CompileError, Graph

# Hints, measured on networks of 30 to 500,000 weights. A release of XLA may drop any of them.
CPU_FUSED_HINTS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
# The kernel library is quick at products, but slower than XLA's own code at a gradient's long sums.
CPU_HINTS: dict[str, Any] = CPU_FUSED_HINTS | {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
}
# The many short sums of these operators are the exception.
_FUSED = {"mkldnn_rnn_layer", "_scaled_dot_product_flash_attention_for_cpu", "_safe_softmax"}
# An SVI loop compiles up to a fifth sooner at this level, and its steps are no slower.
CPU_SVI_HINTS: dict[str, Any] = {"xla_backend_optimization_level": 1}
# For programs that run once, where compiling is all of the cost.
CPU_QUICK_HINTS: dict[str, Any] = {"xla_backend_optimization_level": 0}


def gradient_hints(graph: Graph | None) -> dict[str, Any]:
    return CPU_FUSED_HINTS if graph and graph.operators & _FUSED else CPU_HINTS


@cache
def _start() -> None:
    """Start JAX's backends so that torch keeps its share of a GPU."""
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    unset = name not in os.environ
    os.environ.setdefault(name, "false")
    try:
        jax.devices()
    finally:
        if unset:
            del os.environ[name]


def jax_device(device: torch.device) -> Any:
    _start()
    try:
        return jax.devices(device.type)[device.index or 0]
    except RuntimeError as error:
        raise CompileError(f"JAX has no backend for the device {device}") from error


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """The settings that translated code needs. They are local to a thread: enter in each one."""
    with (
        jax.enable_x64(True),
        jax.default_device(jax_device(device)),
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        one_blas_thread(),
    ):
        yield


def jax_dtype(dtype: torch.dtype, floats: torch.dtype | None = None) -> np.dtype:
    if floats is not None and dtype.is_floating_point:
        dtype = floats
    return jnp.dtype(str(dtype).removeprefix("torch."))


def share(tensor: Tensor) -> Array:
    """The tensor's own memory where that can be, so neither side may write to it."""
    return jax.dlpack.from_dlpack(tensor.detach().contiguous())


def to_jax(tensor: Tensor) -> Array:
    """A copy on the same device, which compiled code may overwrite."""
    return jnp.array(share(tensor), copy=True)


def to_torch(array: Array) -> Tensor:
    """A copy on the same device."""
    return torch.from_dlpack(array).clone()


def plain_array(array: Array) -> Array:
    """The array itself, or the bits of a random key."""
    return jax.random.key_data(array) if _is_key(array) else array


def tree_to_torch(tree: Any) -> list[Tensor]:
    """A copy of each array in a state of JAX's, such as an optimiser's."""
    return [to_torch(plain_array(leaf)) for leaf in jax.tree.leaves(tree)]


def tree_from_torch(tensors: Sequence[Tensor], like: Any, device: torch.device) -> Any:
    """The inverse of `tree_to_torch`, given a state of the same structure."""

    def convert(tensor: Tensor, old: Array) -> Array:
        array = to_jax(tensor.to(device))
        if _is_key(old):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(old))
        return array

    leaves, structure = jax.tree.flatten(like)
    with on_device(device):
        arrays = [convert(*pair) for pair in zip(tensors, leaves, strict=True)]
    return jax.tree.unflatten(structure, arrays)


def _is_key(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


@cache
def _accepted(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: None, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def jit(
    function: Callable[..., Any],
    device: torch.device,
    hints: dict[str, Any] = CPU_HINTS,
    **options: Any,
) -> Any:
    """`jax.jit` with the hints that this XLA knows. They act only on the outermost `jit`."""
    if device.type == "cpu":
        options["compiler_options"] = {k: v for k, v in hints.items() if _accepted(k, v)}
    return jax.jit(function, **options)
