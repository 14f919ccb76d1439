"""Evaluate a recorded graph with JAX."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array

from .backend import jax_dtype
from .graph import CompileError, Graph, Node, Ref, Spec, map_arguments
from .operators import OPERATORS, RANDOM


def evaluate(
    graph: Graph,
    inputs: Sequence[Array],
    constants: Sequence[Array],
    noise: Array | Mapping[int, Array] | None = None,
    *,
    floats: torch.dtype | None = None,
) -> list[Array]:
    """The graph's outputs, as a pure function that JAX can differentiate, map and compile.

    `noise` is a random key, or what each random node is to draw. `floats` replaces every
    floating-point type, which is how a float32 model runs in float64.
    """
    values: dict[int, list[Any]] = {}

    def lookup(ref: Ref) -> Array:
        if ref.part >= len(values[ref.node]):
            raise CompileError(
                f"result {ref.part} of the operator {graph.nodes[ref.node].op} "
                "has no translation to JAX"
            )
        return values[ref.node][ref.part]

    def run(index: int, node: Node) -> Any:
        if node.op == "input":
            return inputs[node.args[0]]
        if node.op == "constant":
            return constants[node.args[0]]
        args, kwargs = map_arguments(lookup, Ref, node.args, node.kwargs)
        kwargs.pop("dtype", None)
        spec = node.results[0]
        assert spec is not None
        like = jax.ShapeDtypeStruct(spec.shape, jax_dtype(spec.dtype, floats))
        if node.op == "literal":
            return jnp.asarray(args[0], like.dtype).reshape(like.shape)
        if node.op in RANDOM:
            rule = RANDOM[node.op]
            if noise is None:
                raise CompileError(f"it draws random numbers ({node.op}) where none are allowed")
            if isinstance(noise, Mapping):
                drawn = noise[index].astype(like.dtype)
            else:
                drawn = rule.draw(jax.random.fold_in(noise, index), like, *args, **kwargs)
                drawn = jax.lax.optimization_barrier(drawn)  # Or XLA draws it again for each use.
            return rule.finish(drawn, *args, **kwargs)
        operator = OPERATORS[node.op]
        if operator.takes_like:
            return operator.function(like, *args, **kwargs)
        if "dtype" in node.kwargs:  # As in `sum(x, dtype=...)`, which converts first.
            args = (args[0].astype(like.dtype), *args[1:])
        return operator.function(*args, **kwargs)

    for index, node in graph.nodes.items():
        try:
            result = run(index, node)
            parts = result if isinstance(result, list | tuple) else [result]
            values[index] = [
                None if spec is None else _conform(part, spec, floats)
                for part, spec in zip(parts, node.results, strict=False)
            ]
        except (ArithmeticError, IndexError, NotImplementedError, TypeError, ValueError) as error:
            raise CompileError(
                f"this use of the operator {node.op} fails in JAX: {error}"
            ) from error
    return [lookup(ref) for ref in graph.outputs]


def _conform(result: Any, spec: Spec, floats: torch.dtype | None) -> Array:
    if jnp.shape(result) != spec.shape:
        raise ValueError(f"its shape is {jnp.shape(result)}, and was {spec.shape} in torch")
    return jnp.asarray(result).astype(jax_dtype(spec.dtype, floats))
