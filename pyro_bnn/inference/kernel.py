"""NumPyro's NUTS kernel inside a compiled loop of our own."""

from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import Array
from numpyro.infer import NUTS

from ..compile.backend import gradient_hints, jit
from ..compile.function import CACHE_SIZE

_MAX_DRAWS_A_CALL = 100


class Settings(NamedTuple):
    warmup: int
    draws: int
    target_accept: float
    max_tree_depth: int
    dense_mass: bool
    dtype: torch.dtype


class State(NamedTuple):
    kernel: Any
    """NumPyro's."""
    sums: Array
    """Over this window of the warm-up, of 1, the position and gradient, and their squares."""


def capacity(size: int) -> int:
    """The most draws that one call of the loop makes."""
    return min(_MAX_DRAWS_A_CALL, 2**20 // size + 1)


@lru_cache(CACHE_SIZE)
def programs(function: Any, settings: Settings, device: torch.device) -> tuple[Any, Any]:
    """A chain's first state, and its loop. Data are arguments, so new data compile nothing."""

    def kernel_at(flat: Array, constants: list[Array], key: Array) -> tuple[NUTS, State]:
        kernel = NUTS(
            potential_fn=lambda flat: function(flat, constants),
            target_accept_prob=settings.target_accept,
            max_tree_depth=settings.max_tree_depth,
            dense_mass=settings.dense_mass,
        )
        state = State(kernel.init(key, settings.warmup, flat), jnp.zeros((5, len(flat))))
        # The loop returns exact types, and would be compiled again if it were given weak ones.
        return kernel, jax.tree.map(lambda leaf: jnp.array(leaf, jnp.asarray(leaf).dtype), state)

    def loop(state: State, constants: list[Array], count: Array) -> Any:
        kernel = kernel_at(state.kernel.z, constants, state.kernel.rng_key)[0]

        def step(i: Array, carry: Any) -> Any:
            before, kept = carry
            after = State(kernel.sample(before.kernel, (), {}), before.sums)
            if not settings.dense_mass:
                after = _with_gradients_in_mass(before, after)
            after = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, before)
            return after, {name: kept[name].at[i].set(v) for name, v in _summary(after).items()}

        size = capacity(len(state.kernel.z))
        blank = {n: jnp.zeros((size, *v.shape), v.dtype) for n, v in _summary(state).items()}
        return jax.lax.fori_loop(0, count, step, (state, blank))

    hints = gradient_hints(getattr(function, "graph", None))
    return jit(lambda *args: kernel_at(*args)[1], device, hints), jit(loop, device, hints)


def _with_gradients_in_mass(before: State, after: State) -> State:
    """Where NumPyro has just set the inverse mass to the draws' variance, use gradients too.

    The root of that variance over the gradients' is the geometric mean of a coordinate's marginal
    and conditional variances. The few stiff weights of a network then do not set every step's size.
    """
    kernel, old, new = after.kernel, before.kernel.adapt_state, after.kernel.adapt_state
    both = jnp.stack([kernel.z, kernel.z_grad])
    sums = before.sums + jnp.concatenate([jnp.ones_like(both[:1]), both, both**2])
    draws, gradients = sums[3:] / sums[0] - (sums[1:3] / sums[0]) ** 2
    inverse = jnp.sqrt(draws / gradients)
    renewed = (new.inverse_mass_matrix != old.inverse_mass_matrix).any()
    inverse = jnp.where(
        renewed & jnp.isfinite(inverse) & (inverse > 0), inverse, new.inverse_mass_matrix
    )
    adapted = new._replace(
        inverse_mass_matrix=inverse,
        mass_matrix_sqrt=inverse**-0.5,
        mass_matrix_sqrt_inv=inverse**0.5,
    )
    sums = jnp.where(new.window_idx != old.window_idx, 0, sums)
    return State(kernel._replace(adapt_state=adapted), sums)


def _summary(state: State) -> dict[str, Array]:
    kernel = state.kernel
    return {
        "flat": kernel.z,
        "lp": -kernel.potential_energy,
        "energy": kernel.energy,
        "diverging": kernel.diverging,
        "n_steps": kernel.num_steps,
        "acceptance_rate": kernel.accept_prob,
        "step_size": kernel.adapt_state.step_size,
    }
