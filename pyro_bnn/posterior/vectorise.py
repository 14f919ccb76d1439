"""Run a Pyro program once for many draws."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from .kernels import QuickerKernels

Tensors = dict[str, Tensor]


def map_draws(
    function: Callable[[Tensors], Tensors], draws: Mapping[str, Tensor], count: int
) -> Tensors:
    """Apply `function` to each of `count` draws, each with fresh noise, and stack the results."""

    def batched(values: Tensors, marker: Tensor) -> Tensors:
        with _BatchedBuffers(marker):
            return function(values)

    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        if count > 1:
            try:
                return torch.vmap(batched, randomness="different")(dict(draws), torch.zeros(count))
            except Exception:  # Not all programs can be mapped; a real fault recurs in the loop.
                pass
        kernels, results = QuickerKernels(), []
        for i in range(count):  # Watching every call costs time, which the first draw must justify.
            with kernels if kernels.used or not i else nullcontext():
                results.append(function({name: v[i] for name, v in draws.items()}))
    return {name: torch.stack([result[name] for result in results]) for name in results[0]}


def map_plainly(
    function: Callable[..., Tensor], draws: Sequence[Tensor], out: Tensor, size: int
) -> None:
    """Fill `out` with a function that has no noise, of `size` draws at a time where it can."""
    kernels, done = QuickerKernels(), 0
    with suppress(Exception):  # As above.
        while size >= 4 and done < len(out):
            part = slice(done, done + size)
            with kernels if kernels.used or not done else nullcontext():
                out[part] = torch.vmap(function)(*(v[part] for v in draws))
            done += size
    for i in range(done, len(out)):
        with kernels if kernels.used or not i else nullcontext():
            out[i] = function(*(v[i] for v in draws))


class _BatchedBuffers(QuickerKernels):
    """Distributions draw by filling an empty tensor, which `vmap` needs to be one for each draw."""

    def __init__(self, marker: Tensor) -> None:
        super().__init__()
        self.marker = marker

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and kwargs.get("generator") is not None:
            raise NotImplementedError("a generator of the program's own may fix its numbers")
        result = super().__torch_function__(func, types, args, kwargs)
        by_shape = func is Tensor.new and len(args) == 2 and isinstance(args[1], torch.Size)
        if by_shape or func in (torch.empty, torch.empty_like, Tensor.new_empty):
            return self.marker.new_empty(result.shape, dtype=result.dtype, device=result.device)
        return result
