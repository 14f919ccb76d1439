"""Compile a torch function, and prove on other inputs that XLA computes the same thing."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import jax
import numpy as np
import torch
from jax import Array
from torch import Tensor

from .backend import CPU_QUICK_HINTS, jit, on_device, to_jax, to_torch
from .graph import CompileError, Graph, Recording
from .record import record
from .translate import evaluate

CACHE_SIZE = 32
"""How many programs of each kind stay compiled."""

# Gradients through Gamma draws differ between the libraries by up to 4e-4, whatever the precision.
GRADIENT_TOLERANCE = 2e-3
VALUE_TOLERANCE = 1e-4

# Random operators that do not repeat a result by chance.
_CONTINUOUS_DRAWS = {"normal", "rand", "rand_like", "randn", "randn_like", "uniform"}


@dataclass(frozen=True)
class Compiled:
    """A graph with its constants, for `translate.evaluate`. Use it only after `check()`."""

    graph: Graph
    constants: list[Array]
    device: torch.device
    _other_inputs: list[Tensor]
    _other_run: Recording
    _gradients: list[Tensor]

    def check(self) -> None:
        """Compare outputs and gradients with torch's, at the other inputs and on the same noise.

        It runs no user code, so it can share the wait with another compilation.
        """
        wanted = tuple(i for i, tensor in enumerate(self._other_inputs) if tensor.requires_grad)
        with on_device(self.device):
            gradients, outputs = _checker(self.graph, wanted, self.device)(
                [to_jax(tensor) for tensor in self._other_inputs],
                self.constants,
                {index: to_jax(drawn) for index, drawn in self._other_run.noise.items()},
            )
        _compare("value", outputs, self._other_run.outputs, VALUE_TOLERANCE)
        _compare("gradient", gradients, self._gradients, GRADIENT_TOLERANCE)


def compile_function(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    other_inputs: Sequence[Tensor],
) -> Compiled:
    """Record `function`, whose first output is a scalar to differentiate.

    `other_inputs` are different values of the same shapes. They are swapped into `inputs` for a
    second run, which must take the same path, and which `Compiled.check` compares XLA with.
    Gradients are checked for the inputs that require them.
    """
    first = record(function, inputs)
    foreign_state = _foreign_random_state()
    originals = [tensor.data for tensor in inputs]
    try:
        for tensor, other in zip(inputs, other_inputs, strict=True):
            tensor.data = other.detach()
        second = record(function, inputs)
        gradients = _gradients(second.outputs[0], [t for t in inputs if t.requires_grad])
        # An output may be one of the inputs, whose values are about to be swapped back.
        second = replace(second, outputs=[output.detach() for output in second.outputs])
    finally:
        for tensor, original in zip(inputs, originals, strict=True):
            tensor.data = original
    if first.graph != second.graph or not all(map(_same, first.constants, second.constants)):
        raise CompileError(
            "two runs recorded different programs, so a changing value passes through Python"
        )
    # Another thread may have moved that state, so it must do so in further runs too.
    if _foreign_random_state() != foreign_state and all(
        _moves_foreign_state(function, inputs) for _ in range(5)
    ):
        raise CompileError("it draws random numbers from NumPy or Python, and not from torch")
    if _repeats_draws(first, second):
        raise CompileError("it seeds torch's generator, so its draws are the same in every call")
    device = first.outputs[0].device
    with on_device(device):
        constants = [to_jax(constant.to(device)) for constant in first.constants]
    others = [
        other.detach().requires_grad_(tensor.requires_grad)
        for tensor, other in zip(inputs, other_inputs, strict=True)
    ]
    return Compiled(first.graph, constants, device, others, second, gradients)


def _gradients(output: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    if not (inputs and output.requires_grad):
        return [torch.zeros_like(tensor) for tensor in inputs]
    return [g.to_dense() for g in torch.autograd.grad(output, inputs, materialize_grads=True)]


def _foreign_random_state() -> Any:
    """A coin thrown outside torch may fall the same way twice, but it moves this state."""
    return random.getstate(), [np.asarray(part).tobytes() for part in np.random.get_state()]


def _moves_foreign_state(function: Callable[..., Any], inputs: Sequence[Tensor]) -> bool:
    before = _foreign_random_state()
    function(*inputs)
    return _foreign_random_state() != before


def _repeats_draws(first: Recording, second: Recording) -> bool:
    return any(
        first.graph.nodes[index].op in _CONTINUOUS_DRAWS
        and drawn.numel() > 0
        and torch.equal(drawn, second.noise[index])
        for index, drawn in first.noise.items()
    )


def _same(a: Tensor, b: Tensor) -> bool:
    return a is b or torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


@lru_cache(CACHE_SIZE)
def _checker(graph: Graph, wanted: tuple[int, ...], device: torch.device) -> Any:
    def run(inputs: list[Array], constants: list[Array], noise: dict[int, Array]) -> Any:
        def first_output(chosen: list[Array]) -> Any:
            merged = dict(enumerate(inputs)) | dict(zip(wanted, chosen, strict=True))
            outputs = evaluate(graph, list(merged.values()), constants, noise)
            return outputs[0], outputs

        return jax.grad(first_output, has_aux=True)([inputs[i] for i in wanted])

    return jit(run, device, CPU_QUICK_HINTS)


def _compare(what: str, ours: list[Array], torchs: list[Tensor], tolerance: float) -> None:
    expected = [tensor.detach().double() for tensor in torchs]
    if not all(tensor.isfinite().all() for tensor in expected):
        raise CompileError(f"torch's {what} is not finite, so the translation cannot be checked")
    largest = max((float(tensor.norm()) for tensor in expected), default=0.0)
    for array, tensor, original in zip(ours, expected, torchs, strict=True):
        # A result that is small through cancellation carries the rounding of the large ones.
        rounding = torch.finfo(original.dtype).eps if original.is_floating_point() else 0.0
        allowed = tolerance * float(tensor.norm()) + 32 * rounding * (largest + 1)
        error = float((to_torch(array).to(tensor) - tensor).norm())
        if not error <= allowed:
            raise CompileError(
                f"the compiled {what} differs from torch's by {error:.3g} in "
                f"{float(tensor.norm()):.3g} (a custom autograd.Function or hook can cause this)"
            )
