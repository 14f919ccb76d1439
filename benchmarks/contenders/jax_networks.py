"""The networks of `tasks`, written by hand for NumPyro. They take the weights by torch's names."""

import jax
import jax.numpy as jnp
from jax import lax

from .tasks import BLOCKS, HEADS


def _linear(w, name, x):
    return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)


def tiny(w, x):
    return _linear(w, 2, jnp.tanh(_linear(w, 0, x)))


def mlp(w, x):
    return _linear(w, 4, jax.nn.relu(_linear(w, 2, jax.nn.relu(_linear(w, 0, x)))))


def cnn(w, x):
    """With channels last, and Flax's pooling."""
    x, layout, window = x.transpose(0, 2, 3, 1), ("NHWC", "HWIO", "NHWC"), (1, 2, 2, 1)
    for name in (0, 3):
        kernel = w[f"{name}.weight"].transpose(2, 3, 1, 0)
        x = lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=layout)
        x = jax.nn.relu(x + w[f"{name}.bias"])
        x = lax.reduce_window(x, -jnp.inf, lax.max, window, window, "VALID")
    x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
    return _linear(w, 9, jax.nn.relu(_linear(w, 7, x)))


def lstm(w, x):
    def step(carry, inputs):
        state, cell = carry
        enter, forget, new, leave = jnp.split(inputs + state @ w["cell.weight_hh_l0"].T, 4, -1)
        cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(enter) * jnp.tanh(new)
        return (jax.nn.sigmoid(leave) * jnp.tanh(cell), cell), None

    bias = w["cell.bias_ih_l0"] + w["cell.bias_hh_l0"]
    inputs = x.swapaxes(0, 1) @ w["cell.weight_ih_l0"].T + bias
    zeros = jnp.zeros((len(x), len(bias) // 4))
    return _linear(w, "head", lax.scan(step, (zeros, zeros), inputs)[0][0])


def transformer(w, x):
    x = _linear(w, "embed", x)
    for name in (f"blocks.{index}" for index in range(BLOCKS)):
        mixed = _linear(w, f"{name}.mix", jax.nn.standardize(x))
        parts = jnp.unstack(mixed.reshape(*x.shape[:2], 3, HEADS, -1), axis=2)
        x += _linear(w, f"{name}.join", jax.nn.dot_product_attention(*parts).reshape(x.shape))
        hidden = jax.nn.relu(_linear(w, f"{name}.up", jax.nn.standardize(x)))
        x += _linear(w, f"{name}.down", hidden)
    return _linear(w, "head", x.mean(1))
