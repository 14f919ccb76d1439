"""Random operators, as `jax.random` calls on a key of their own."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from .table import random_operator


@random_operator("randn", "randn_like")
def randn(key: Array, like: ShapeDtypeStruct, *args: Any) -> Array:
    return jax.random.normal(key, like.shape, like.dtype)


@random_operator("normal")
def normal(key: Array, like: ShapeDtypeStruct, *args: Any) -> Array:
    """`torch.normal(mean, std[, size])`, or `tensor.normal_([mean[, std]])`."""
    given = [arg for arg in args if not isinstance(arg, tuple)]
    mean, std = given + [0.0, 1.0][len(given) :]
    return lax.stop_gradient(mean + std * randn(key, like))


@random_operator("rand", "rand_like")
def rand(key: Array, like: ShapeDtypeStruct, *args: Any) -> Array:
    return jax.random.uniform(key, like.shape, like.dtype)


@random_operator("uniform")
def uniform(key: Array, like: ShapeDtypeStruct, low: float = 0, high: float = 1) -> Array:
    return jax.random.uniform(key, like.shape, like.dtype, low, high)


@random_operator("exponential")
def exponential(key: Array, like: ShapeDtypeStruct, rate: float = 1) -> Array:
    tiny = jnp.finfo(like.dtype).tiny  # torch never draws zero.
    return jnp.maximum(jax.random.exponential(key, like.shape, like.dtype) / rate, tiny)


@random_operator("cauchy")
def cauchy(key: Array, like: ShapeDtypeStruct, median: float = 0, sigma: float = 1) -> Array:
    return median + sigma * jax.random.cauchy(key, like.shape, like.dtype)


@random_operator("bernoulli")
def bernoulli(key: Array, like: ShapeDtypeStruct, *args: Any) -> Array:
    return jax.random.bernoulli(key, args[-1] if args else 0.5, like.shape)


@random_operator("randint")
def randint(key: Array, like: ShapeDtypeStruct, *args: Any) -> Array:
    low, high = (0, *args[:-1])[-2:]
    return jax.random.randint(key, like.shape, low, high)


@random_operator("randperm")
def randperm(key: Array, like: ShapeDtypeStruct, size: int) -> Array:
    return jax.random.permutation(key, size)


def _apply_mask(mask: Array, x: Array, p: float, train: bool | None) -> tuple[Array, Array]:
    return (x if train is False else x * mask * (1 / (1 - p) if p < 1 else 0.0)), mask


@random_operator("native_dropout", finish=_apply_mask, noise_part=1)
def dropout(key: Array, like: ShapeDtypeStruct, x: Array, p: float, train: bool | None) -> Array:
    return jax.random.bernoulli(key, 1.0 if train is False else 1 - p, like.shape)
