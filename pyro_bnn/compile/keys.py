"""Random keys that are cheap on a CPU.

JAX's default generator runs there as a loop of its own, which took most of a small model's step.
SplitMix64 (Steele, Lea and Flood, 2014) hashes a counter in a few instructions that XLA fuses with
their use. Its keys work in every `jax.random` function, inside `backend.on_device`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import define_prng_impl

_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


def _mix(z: Array) -> Array:
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> 31)


def _state(key: Array) -> Array:
    return key[0].astype(jnp.uint64) << 32 | key[1].astype(jnp.uint64)


def _key(state: Array) -> Array:
    return jnp.stack([state >> 32, state], -1).astype(jnp.uint32)


def _outputs(state: Array, positions: Array) -> Array:
    return _mix(state + (positions.astype(jnp.uint64) + 1) * _INCREMENT)


def _positions(shape: tuple[int, ...]) -> Array:
    return lax.iota(jnp.uint64, math.prod(shape)).reshape(shape)


def _bits(key: Array, width: int, shape: tuple[int, ...]) -> Array:
    return (_outputs(_state(key), _positions(shape)) >> (64 - width)).astype(f"uint{width}")


# New keys come from streams of their own, so that none repeats the bits of its parent.
_SPLITMIX = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _key(_mix(seed.astype(jnp.uint64))),
    split=lambda key, shape: _key(_outputs(_mix(_state(key) ^ 1), _positions(shape))),
    fold_in=lambda key, data: _key(_outputs(_mix(_state(key) ^ 2), jnp.asarray(data))),
    random_bits=_bits,
    name="splitmix64",
    tag="splitmix",
)


@jax.jit
def random_key(seed: int) -> Array:
    return jax.random.key(seed, impl=_SPLITMIX)
