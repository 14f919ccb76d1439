"""An optax transformation as a value: two that compute the same thing share a compilation."""

import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun
from torch import Tensor

from .backend import jax_dtype, plain_array


class FrozenOptimizer:
    """`optimizer`, traced once for lists of arrays like `values`. Its state is a flat list.

    What its closures hold later on no longer matters. Make it inside `on_device`.
    """

    def __init__(self, optimizer: Any, values: Sequence[Tensor]) -> None:
        specs = [jax.ShapeDtypeStruct(value.shape, jax_dtype(value.dtype)) for value in values]
        # New functions, since JAX remembers the trace of one that it has seen.
        self._init, state = jax.make_jaxpr(lambda v: optimizer.init(v), return_shape=True)(specs)
        self._update = jax.make_jaxpr(lambda *a: optimizer.update(*a))(specs, state, specs)
        digest, self._calls_back = hashlib.sha256(), False
        for jaxpr in (self._init, self._update):
            text = jax.jit(jaxpr_as_fun(jaxpr)).lower(*jaxpr.in_avals).as_text()
            self._calls_back |= "callback" in text  # The text does not say which function.
            digest.update(text.encode())
            for constant in map(plain_array, jaxpr.consts):
                digest.update(np.asarray(constant).tobytes())
        self.digest = digest.hexdigest()

    def init(self, values: list[Array]) -> list[Array]:
        return jaxpr_as_fun(self._init)(*values)

    def update(self, gradients: list[Array], state: list[Array], values: list[Array]) -> Any:
        results = jaxpr_as_fun(self._update)(*gradients, *state, *values)
        return results[: len(values)], results[len(values) :]

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        alike = isinstance(other, FrozenOptimizer) and self.digest == other.digest
        return self is other or (alike and not self._calls_back)
