"""LSTM and GRU layers and cells."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .table import operator


def _gates(products: Array, bias: Array | None, count: int) -> list[Array]:
    return jnp.split(products if bias is None else products + bias, count, -1)


def _lstm_cell(cell: Array, *gates: Array) -> tuple[Array, Array]:
    enter, forget, candidate, leave = gates
    cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(enter) * jnp.tanh(candidate)
    return jax.nn.sigmoid(leave) * jnp.tanh(cell), cell


@operator("mkldnn_rnn_layer")
def lstm_layer(
    x: Array,
    of_input: Array,
    of_state: Array,
    input_bias: Array,
    state_bias: Array,
    state: Array,
    cell: Array,
    reverse: bool,
    *options: Any,
) -> tuple[Array, Array, Array]:
    """One direction of one layer, time first, as a loop: XLA compiles an unrolled one slowly."""
    inputs, has_biases = x @ of_input.T, options[4]
    inputs = inputs + (input_bias + state_bias) if has_biases else inputs
    return _recur(reverse, inputs, of_state, (state, cell))


def _lstm_step(cell: Array, gates: Array) -> tuple[Array, Array]:
    return _lstm_cell(cell, *_gates(gates, None, 4))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recur(reverse: bool, inputs: Array, weight: Array, start: Any) -> tuple[Array, Array, Array]:
    """JAX's own gradient would add to the weight's at each step, where one product serves all."""
    return _forward(reverse, inputs, weight, start)[0]


def _forward(reverse: bool, inputs: Array, weight: Array, start: Any) -> Any:
    def step(before: tuple[Array, Array], own: Array) -> Any:
        gates = lax.optimization_barrier(own + before[0] @ weight.T)
        after = _lstm_step(before[1], gates)
        return after, (after[0], gates, *before)

    end, (states, *kept) = lax.scan(step, start, inputs, reverse=reverse)
    return (states, *end), (weight, *kept)


def _backward(reverse: bool, kept: Any, pulls: Any) -> Any:
    weight, gates, states, cells = kept

    def step(later: tuple[Array, Array], own: Any) -> Any:
        *arguments, pull = own
        found = jax.vjp(_lstm_step, *arguments)[1]((later[0] + pull, later[1]))
        on_cell, on_gates = lax.optimization_barrier(found)
        return (on_gates @ weight, on_cell), on_gates

    on_start, on_gates = lax.scan(step, pulls[1:], (cells, gates, pulls[0]), reverse=not reverse)
    return on_gates, jnp.einsum("trg,tru->gu", on_gates, states), on_start


_recur.defvjp(_forward, _backward)


@operator("_thnn_fused_lstm_cell")
def gpu_lstm_cell(
    of_input: Array, of_state: Array, cell: Array, input_bias: Any = None, state_bias: Any = None
) -> tuple[Array, Array]:
    pairs = zip(_gates(of_input, input_bias, 4), _gates(of_state, state_bias, 4), strict=True)
    return _lstm_cell(cell, *(a + b for a, b in pairs))


@operator("_thnn_fused_gru_cell")
def gpu_gru_cell(
    of_input: Array, of_state: Array, state: Array, input_bias: Any = None, state_bias: Any = None
) -> tuple[Array]:
    x, h = _gates(of_input, input_bias, 3), _gates(of_state, state_bias, 3)
    reset, keep = (jax.nn.sigmoid(x[gate] + h[gate]) for gate in (0, 1))
    candidate = jnp.tanh(x[2] + reset * h[2])
    return (candidate + keep * (state - candidate),)
