"""Quicker ways to the same values, where no gradient is wanted."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class QuickerKernels(TorchFunctionMode):
    used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func is functional.max_pool2d
            and args
            and args[0].is_cpu
            and not torch.is_grad_enabled()
        ):
            func, self.used = _max_pool2d, True
        return func(*args, **(kwargs or {}))


def _max_pool2d(x: Tensor, kernel_size: Any, stride: Any = None, *args: Any, **rest: Any) -> Tensor:
    """Torch's kernel also finds where each maximum lies, one element at a time."""
    usual = {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}
    size, plain = kernel_size, not args and usual | rest == usual and x.dim() in (3, 4)
    if not (plain and size in (2, 3, 4) and stride in (None, size) and size <= min(x.shape[-2:])):
        return functional.max_pool2d(x, kernel_size, stride, *args, **rest)
    for axis in (-2, -1):
        tiles = x.narrow(axis, 0, x.shape[axis] // size * size).unflatten(axis, (-1, size))
        x = reduce(torch.maximum, tiles.unbind(axis))
    return x
