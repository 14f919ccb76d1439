"""Insert dropout wherever a trainable tensor multiplies something computed from the data."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from ..products import LINEAR_LAYERS, MATMULS, TRANSPOSED_LAYERS
from .calls import OwnDropout
from .masks import Masks, Request

_CELLS = torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell
_FIRST = *LINEAR_LAYERS, *TRANSPOSED_LAYERS, *_CELLS
_EITHER = (
    *(*MATMULS, torch.bmm, torch.mv, torch.inner, torch.tensordot, torch.linalg.matmul),
    *(Tensor.bmm, Tensor.mv, Tensor.inner, Tensor.__rmatmul__, functional.bilinear),
)
_AFTER_BIAS = torch.addmm, torch.addmv, torch.baddbmm, Tensor.addmm, Tensor.addmv, Tensor.baddbmm
LAYERS: dict[Any, slice] = {
    **dict.fromkeys(_FIRST, slice(1)),
    **dict.fromkeys(_EITHER, slice(2)),
    **dict.fromkeys(_AFTER_BIAS, slice(1, 3)),
    torch.einsum: slice(None),
}
"""The calls that count as a layer, with the arguments that may be its input."""

_FROM_FIRST = {Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as, Tensor.reshape_as}
_DATA = None


class InsertedDropout(OwnDropout):
    """Follows each tensor back to the data or to trainable tensors. Other dropout is off.

    `rates` maps names and patterns to probabilities: a name beats a pattern, and a longer pattern
    a shorter one.
    """

    def __init__(self, masks: Masks, rates: Mapping[str, float], data: Iterable[Tensor]) -> None:
        super().__init__(masks, force=False)
        self.rates = rates
        self.met: set[str] = set()
        """The trainable tensors that were found in a layer."""
        self.origins = WeakIdKeyDictionary()
        for tensor in data:
            self.origins[tensor] = _DATA

    def note_trainable(self, name: str, tensor: Tensor) -> None:
        self.origins[tensor] = frozenset([name])

    def is_data(self, tensor: Tensor) -> bool:
        return self._origin(tensor) is _DATA

    def rate(self, p: float, training: bool) -> float:
        return 0.0

    def looks_inside(self, p: float) -> bool:
        return True

    def rate_before(self, x: Tensor, weights: Any, own: float) -> float:
        if not (self.is_data(x) and x.is_floating_point()):
            return 0.0
        names = {name for each in _tensors(weights) for name in self._origin(each) or ()}
        self.met |= names
        keys = [key for key in self.rates if any(matches(key, name) for name in names)]
        return self.rates[max(keys, key=lambda key: (key in names, len(key)))] if keys else 0.0

    def drop(self, request: Request, *, alpha: bool = False) -> Tensor:
        result = super().drop(request, alpha=alpha)
        if result is not request.x:
            self.origins[result] = _DATA
        return result

    def other(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func in LAYERS:
            args, kwargs = self._with_dropout(func, args, dict(kwargs))
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name.startswith("new_") or name.endswith("_like"):
            return result
        made = list(_tensors(args[0] if func is Tensor.__setitem__ else result))
        if made:
            read = _tensors(args[0] if func in _FROM_FIRST else (args, [*kwargs.values()]))
            origins = [self._origin(each) for each in read]
            origin = _DATA if _DATA in origins else frozenset().union(*filter(None, origins))
            for tensor in made:
                self.origins[tensor] = origin
        return result

    def _with_dropout(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        operands = [*args, *kwargs.values()]

        def dropped(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return [dropped(each) for each in x]
            if not isinstance(x, Tensor):
                return x
            return self.drop(Request(x, self.rate_before(x, operands, 0.0), x.dim()))

        if not args and "input" in kwargs:
            kwargs["input"] = dropped(kwargs["input"])
        args = list(args)
        args[LAYERS[func]] = dropped(args[LAYERS[func]])
        return args, kwargs

    def _origin(self, tensor: Tensor) -> frozenset[str] | None:
        """The trainable tensors that it is made from, unless it depends on the data."""
        unnamed = isinstance(tensor, nn.Parameter) and tensor.requires_grad
        return self.origins.get(tensor, frozenset([""] if unnamed else []))


def matches(key: str, name: str) -> bool:
    return key == name or fnmatchcase(name, key)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
