"""The negative log joint as a JAX function: translated, or else calling back into torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from ..compile import CompileError
from ..compile.function import Compiled
from ..compile.graph import Graph
from ..compile.operators import RANDOM
from ..compile.translate import evaluate
from ..model.data import Data
from ..model.parameters import Parameters
from ..objectives.compiling import compile_checked, nudged
from ..objectives.log_joint import LogJoint
from .chains import Potential, compile_chain
from .kernel import Settings


def make_potential(
    joint: LogJoint, data: Data, parameters: Parameters, start: Tensor, settings: Settings
) -> Potential:
    def in_torch(flat: Tensor) -> list[Tensor]:
        return [joint.potential(flat, data)]

    def as_potential(program: Compiled) -> Potential:
        if program.graph.operators & RANDOM.keys():
            raise ValueError(_RANDOM)
        function = _Translated(program.graph, settings.dtype)
        return Potential(function, program.constants, program.device)

    try:
        program = compile_checked(
            in_torch,
            [start.clone().requires_grad_()],
            lambda: [nudged(start)],
            parameters,
            lambda program: compile_chain(as_potential(program), settings, start),
        )
    except CompileError as error:
        callback = _InTorch(lambda flat: in_torch(flat)[0], parameters, start)
        with parameters.running(0), torch.no_grad():
            if not torch.allclose(in_torch(start)[0], in_torch(start)[0]):
                raise ValueError(_RANDOM) from error
        return Potential(callback, [], torch.device("cpu"), str(error))
    return as_potential(program)


_RANDOM = (
    "the model draws random numbers outside its sample sites (dropout in training mode does), so "
    "it has no fixed density for NUTS"
)


@dataclass(frozen=True)
class _Translated:
    """Equal graphs make equal functions, which share a compilation."""

    graph: Graph
    dtype: torch.dtype

    def __call__(self, flat: Array, constants: list[Array]) -> Array:
        value = evaluate(self.graph, [flat], constants, floats=self.dtype)[0]
        return value.astype(flat.dtype)


class _InTorch:
    def __init__(
        self, function: Callable[[Tensor], Tensor], parameters: Parameters, like: Tensor
    ) -> None:
        self.function, self.parameters, self.like = function, parameters, like

    def __call__(self, flat: Array, constants: list[Array]) -> Array:
        @jax.custom_vjp
        def potential(flat: Array) -> Array:
            return forward(flat)[0]

        def forward(flat: Array) -> tuple[Array, Array]:
            # The callback's thread may have float64 turned off, so the numbers travel as bits.
            bits = jax.lax.bitcast_convert_type(flat, jnp.uint32)
            shape = jax.ShapeDtypeStruct((len(flat) + 1, 2), jnp.uint32)
            packed = jax.pure_callback(self._value_and_gradient, shape, bits)
            both = jax.lax.bitcast_convert_type(packed, jnp.float64)
            return both[0], both[1:]

        potential.defvjp(forward, lambda gradient, cotangent: (cotangent * gradient,))
        return potential(flat)

    def _value_and_gradient(self, bits: Any) -> np.ndarray:
        flat = torch.from_numpy(np.array(bits).view(np.float64)[:, 0]).to(self.like)
        with self.parameters.running(0), torch.enable_grad():
            try:
                value = self.function(flat.requires_grad_())
                both = torch.cat([value[None], *torch.autograd.grad(value, flat)])
            except torch.linalg.LinAlgError:  # NUTS takes NaN as a divergence.
                both = torch.full((len(flat) + 1,), torch.nan)
        return both.double().numpy(force=True)[:, None].view(np.uint32)
