"""Gamma draws, and our own operators for the incomplete gamma function and its inverse."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.scipy import special

from .table import operator, random_operator

operator("pyro_bnn.gammainc")(special.gammainc)


@jax.custom_jvp
def _with_implicit_gradient(drawn: Array, concentration: Array) -> Array:
    return drawn


_with_implicit_gradient.defjvps(
    None,
    lambda tangent, _, drawn, concentration: tangent * lax.random_gamma_grad(concentration, drawn),
)


@random_operator("_standard_gamma", finish=_with_implicit_gradient)
def gamma(key: Array, like: ShapeDtypeStruct, concentration: Array) -> Array:
    """Marsaglia and Tsang's rejection method. JAX's own runs a loop for each element in turn."""
    shape = lax.stop_gradient(concentration).astype(jnp.promote_types(like.dtype, jnp.float32))
    d = jnp.where(shape < 1, shape + 1, shape) - 1 / 3

    def uniform(key: Array) -> Array:
        return 1 - jax.random.uniform(key, shape.shape, shape.dtype)

    def attempt(state: Any) -> Any:
        key, drawn, waiting = state
        key, first, second = jax.random.split(key, 3)
        z = jax.random.normal(first, shape.shape, shape.dtype)
        v = (1 + z * lax.rsqrt(9 * d)) ** 3
        rejected = (v <= 0) | (jnp.log(uniform(second)) > z * z / 2 + d * (1 - v + jnp.log(v)))
        return key, jnp.where(waiting, d * v, drawn), waiting & rejected

    start = key, d, jnp.ones(shape.shape, bool)
    key, drawn, _ = lax.while_loop(lambda state: state[2].any(), attempt, start)
    drawn = jnp.where(shape < 1, drawn * uniform(key) ** (1 / shape), drawn)
    return jnp.maximum(drawn.astype(like.dtype), jnp.finfo(like.dtype).tiny)


def _log_density(a: Array, x: Array) -> Array:
    return special.xlogy(a - 1, x) - x - special.gammaln(a)


@jax.custom_jvp
def _inverse(a: Array, p: Array) -> Array:
    """Newton's method for log x on the log of the nearer tail, which is concave there."""
    upper = p > 0.5
    target = jnp.log(jnp.where(upper, 1 - p, p))
    # For small x the lower tail is x^a / Γ(a + 1), which bounds the root from below.
    floor = (jnp.log(p) + special.gammaln(a + 1)) / a
    cube = a * (1 - 1 / (9 * a) + special.ndtri(p) / (3 * jnp.sqrt(a))) ** 3  # Wilson and Hilferty.

    def improve(state: Any) -> Any:
        count, log_x, _ = state
        x = jnp.exp(log_x)
        tail = jnp.log(jnp.where(upper, special.gammaincc(a, x), special.gammainc(a, x)))
        step = (tail - target) * jnp.exp(tail - _log_density(a, x) - log_x)
        step = jnp.clip(jnp.nan_to_num(jnp.where(upper, step, -step)), -1, 1)
        return count + 1, log_x + step, jnp.abs(step).max(initial=0)

    start = 0, jnp.maximum(floor, jnp.log(jnp.maximum(cube, 0))), jnp.ones((), a.dtype)
    # The error after a step is about the step's square.
    log_x = lax.while_loop(lambda state: (state[0] < 50) & (state[2] > 1e-6), improve, start)[1]
    return jnp.exp(log_x)


_inverse.defjvps(
    lambda tangent, x, a, p: tangent * lax.random_gamma_grad(a, x),
    lambda tangent, x, a, p: tangent * jnp.exp(-_log_density(a, x)),
)


@operator("pyro_bnn.gammaincinv")
def gammaincinv(a: Array, p: Array) -> Array:
    return jnp.maximum(
        _inverse(a.astype(jnp.float64), p.astype(jnp.float64)), jnp.finfo(p.dtype).tiny
    )
