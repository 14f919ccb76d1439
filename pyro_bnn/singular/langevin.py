"""Stochastic gradient Langevin dynamics under a Gaussian tether, as an optax transformation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from ..compile.keys import random_key

# The step, times the variance of the gradient in the stiffest direction. The noise of minibatches
# adds at most about half of this share to a direction's loss.
_STEP = 0.05
# A start far stiffer than any model's, and the steps in which the averages forget it.
_STIFF = 1e12
_FORGETFUL = 2000


class _State(NamedTuple):
    steps: Array
    noise: Array
    squares: Array
    """The mean square of each gradient."""
    direction: Array
    """The leading eigenvector of the standardised gradients' covariance, times its eigenvalue."""


def langevin(beta: float, tether: float, seed: int) -> Any:
    """Sample offsets d from the density `exp(-beta * loss(d) - tether * |d|² / 2)`.

    At equilibrium the gradient's covariance is the mean Hessian plus the noise of minibatches, and
    both limit the step. So each weight's step is inverse to its gradient's variance, and all are
    divided by the largest eigenvalue that remains, from a running power iteration. After a warm-up
    the averages cover the whole run, so the adaptation dies away.

    Each step's noise is the mean of two successive draws (Leimkuhler and Matthews, 2013), which
    samples a Gaussian exactly at any stable step.
    """

    def normal(count: Array, like: Array) -> Array:
        return jax.random.normal(
            jax.random.fold_in(random_key(seed), count), like.shape, like.dtype
        )

    def init(offsets: Any) -> _State:
        flat, count = ravel_pytree(offsets)[0], jnp.zeros((), jnp.int32)
        noise = normal(count, flat)
        return _State(count, noise, jnp.full_like(flat, _STIFF), noise)

    def update(gradients: Any, state: _State, offsets: Any) -> tuple[Any, _State]:
        flat, unravel = ravel_pytree(offsets)
        gradient = beta * ravel_pytree(gradients)[0]
        count = state.steps + 1
        rate = (1 / jnp.maximum(10 + count / 10, count - _FORGETFUL)).astype(flat.dtype)
        squares = state.squares + rate * (gradient**2 - state.squares)
        variance = squares + tether
        standard = gradient / jnp.sqrt(variance)
        unit = state.direction / jnp.linalg.norm(state.direction)
        # The tether alone has the eigenvalue one, which counts where all gradients vanish.
        length = jnp.maximum(jnp.linalg.norm(state.direction), 1)
        direction = (1 - rate) * length * unit + rate * (standard @ unit) * standard
        step, noise = _STEP / (length * variance), normal(count, flat)
        move = jnp.sqrt(step) * (state.noise + noise) - step * (gradient + tether * flat)
        return unravel(move / 2), _State(count, noise, squares, direction)

    return optax.GradientTransformation(init, update)
