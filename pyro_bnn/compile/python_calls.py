"""The calls of torch's Python interface that a record of operators would miss or misread."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .graph import Ref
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
    # A distribution made while validation was on goes on checking its values through this call.
    torch._is_all_true: lambda valid: torch.tensor(True),
}


class _Selection(NamedTuple):
    """`source[mask]` for a mask that changes. It has no fixed shape, so it can only be assigned."""

    placeholder: Tensor
    source: Tensor
    mask: Ref


class PythonCalls(TorchFunctionMode):
    def __init__(self, values: Values, refuse: Callable[[str], NoReturn]) -> None:
        super().__init__()
        self.values = values
        self.refuse = refuse
        self.selections: dict[int, _Selection] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.__setitem__ and self.completes_selection(*args):
            target, mask, placeholder = args
            mask = mask.reshape(*mask.shape, *[1] * (target.ndim - mask.ndim))
            target.copy_(torch.where(mask, self.selections[id(placeholder)].source, target))
            return None
        self.require_no_selection((args, kwargs))
        if func is Tensor.__getitem__ and self.is_changing_mask(args[1]):
            placeholder = args[0].new_empty(0)
            selection = _Selection(placeholder, args[0].clone(), self.values.ref(args[1]))
            self.selections[id(placeholder)] = selection
            return placeholder
        if func in _EXPORTS:
            self.require_fixed(args[0])
        elif func in _CONSTRUCTORS:  # These read the tensors in a list as Python numbers.
            self.require_fixed([a for a in (*args, *kwargs.values()) if not isinstance(a, Tensor)])
        elif func == Tensor.data.__set__:  # type: ignore[attr-defined]
            self.refuse("assigning to `.data` changes a tensor behind the back of autograd")
        elif func in (Tensor.detach_, torch.detach_) and args[0] in self.values:
            self.values.enter(args[0], self.values.ref(args[0]), args[0], detached=True)
        return _REWRITES.get(func, func)(*args, **kwargs)

    def is_changing_mask(self, index: Any) -> bool:
        return isinstance(index, Tensor) and index.dtype == torch.bool and self.values.varies(index)

    def completes_selection(self, target: Tensor, index: Any, value: Any) -> bool:
        """Whether this is `target[mask] = source[mask]`, which is a `where`."""
        selection = self.selections.get(id(value))
        return (
            selection is not None
            and self.is_changing_mask(index)
            and self.values.ref(index) == selection.mask
            and target.shape == selection.source.shape
        )

    def require_no_selection(self, data: Any) -> None:
        if self.selections and any(id(leaf) in self.selections for leaf in tree_leaves(data)):
            self.refuse("the shape of `tensor[mask]` depends on changing values; use `torch.where`")

    def require_fixed(self, data: Any) -> None:
        if any(isinstance(leaf, Tensor) and self.values.varies(leaf) for leaf in tree_leaves(data)):
            self.refuse(READS_VALUE)
