"""The calls of torch's Python interface that a record of operators would miss or misread."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .memory import Values

READS_VALUE = (
    "Python code reads a tensor that changes between calls (as in `if`, `int` or `.numpy`)"
)

_EXPORTS = (
    *(Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.__deepcopy__),
    *(Tensor.__bool__, Tensor.__float__, Tensor.__index__, Tensor.__int__),
)
_CONSTRUCTORS = torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own reads the labels to check their range."""
    classes = num_classes if num_classes >= 0 else int(input.max()) + 1
    return (input.unsqueeze(-1) == torch.arange(classes, device=input.device)).long()


def _rrelu(input: Tensor, lower: float, upper: float, training: bool, inplace: bool) -> Tensor:
    """torch's own hands its draw back through an argument."""
    slope = torch.empty_like(input).uniform_(lower, upper) if training else (lower + upper) / 2
    result = torch.where(input > 0, input, input * slope)
    return input.copy_(result) if inplace else result


_REWRITES: dict[Any, Callable[..., Tensor]] = {
    functional.one_hot: _one_hot,
    functional.rrelu: _rrelu,
}


class PythonCalls(TorchFunctionMode):
    def __init__(self, values: Values, refuse: Callable[[str], NoReturn]) -> None:
        super().__init__()
        self.values = values
        self.refuse = refuse

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _EXPORTS:
            self.require_fixed(args[0])
        elif func in _CONSTRUCTORS:  # These read the tensors in a list as Python numbers.
            self.require_fixed([a for a in (*args, *kwargs.values()) if not isinstance(a, Tensor)])
        elif func == Tensor.data.__set__:  # type: ignore[attr-defined]
            self.refuse("assigning to `.data` changes a tensor behind the back of autograd")
        elif func in (Tensor.detach_, torch.detach_) and args[0] in self.values:
            self.values.enter(args[0], self.values.ref(args[0]), args[0], detached=True)
        return _REWRITES.get(func, func)(*args, **kwargs)

    def require_fixed(self, data: Any) -> None:
        if any(isinstance(leaf, Tensor) and self.values.varies(leaf) for leaf in tree_leaves(data)):
            self.refuse(READS_VALUE)
