"""A function of weights and rows, run by XLA on a CPU for many sets of weights.

The program takes a fixed number of rows, so it is compiled once for any number of them.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import Tensor

from .backend import CPU_FORWARD_HINTS, jit, on_device
from .function import CACHE_SIZE, compile_function
from .graph import CompileError, Graph
from .translate import evaluate

_CPU = torch.device("cpu")
# A longer program is slow to compile, and torch's kernels for these layers are the quicker.
_MAX_OPERATORS = 600
_QUICKER_IN_TORCH = {"convolution", "mkldnn_rnn_layer", "unsafe_split"}


class Tiled:
    """`function(*weights, tile)`, whose rows must not affect one another. The caller checks it.

    One call of the program takes the rows of `tile`, and up to `group` sets of weights in turn.
    """

    def __init__(
        self, function: Callable[..., Tensor], weights: Sequence[Tensor], tile: Tensor, group: int
    ) -> None:
        inputs = [tensor.clone() for tensor in (*weights, tile)]
        others = [*(weight / 2 for weight in weights), tile.flip(0)]
        program = compile_function(lambda *inputs: [function(*inputs)], inputs, others)
        graph = program.graph
        if len(graph.nodes) > _MAX_OPERATORS or graph.operators & _QUICKER_IN_TORCH:
            raise CompileError("torch runs it faster")
        self._program, self._constants = _over_weights(graph), program.constants
        self._rows, self._group = len(tile), group

    def __call__(self, weights: Sequence[Tensor], x: Tensor, out: Tensor) -> None:
        """Fill `out`, whose axes are the sets of weights, the rows, and those of a row's result."""
        stacks = [weight.numpy() for weight in weights]
        groups = [
            (start, [_cut(stack, start, self._group) for stack in stacks])
            for start in range(0, len(out), self._group)
        ]
        tiles = [(row, _cut(x.numpy(), row, self._rows)) for row in range(0, len(x), self._rows)]
        jobs, results = list(product(groups, tiles)), out.numpy()
        threads = min(torch.get_num_threads(), len(jobs))

        def work(share: int) -> None:
            with on_device(_CPU):
                for (start, group), (row, tile) in jobs[share::threads]:
                    place = results[start : start + self._group, row : row + self._rows]
                    found = self._program(group, tile, self._constants, len(place))
                    place[:] = np.asarray(found)[: len(place), : place.shape[1]]

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, range(threads)))


def _cut(array: np.ndarray, start: int, size: int) -> np.ndarray:
    """`size` entries from `start`, with the last one repeated past the end."""
    if start + size <= len(array):
        return array[start : start + size]
    return array.take(range(start, start + size), axis=0, mode="clip")


@lru_cache(CACHE_SIZE)
def _over_weights(graph: Graph) -> Any:
    def run(group: list[Array], tile: Array, constants: list[Array], count: Array) -> Array:
        def one(index: Array) -> Array:
            return evaluate(graph, [*(stack[index] for stack in group), tile], constants)[0]

        like = jax.eval_shape(one, count)
        results = jnp.zeros((len(group[0]), *like.shape), like.dtype)
        return lax.fori_loop(0, count, lambda i, found: found.at[i].set(one(i)), results)

    return jit(run, _CPU, CPU_FORWARD_HINTS)
