"""Find a model's linear and convolutional layers by watching it run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .products import MATMULS

_BY_ROW = {functional.linear, torch.conv1d, torch.conv2d, torch.conv3d}
_TRANSPOSED = {torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d}
_SUMS = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__}
# Views through which a weight is often used.
_FLIPS = {Tensor.t, torch.t, Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]
_RESHAPES = {Tensor.squeeze, Tensor.unsqueeze, Tensor.reshape, Tensor.view}


@dataclass(frozen=True)
class Layer:
    weight: str
    unit_axis: int | None
    """The weight's axis of output units; None for a vector, which is one unit."""
    bias: str | None = None

    def by_unit(self, weight: Tensor) -> Tensor:
        """Sum over each unit's inputs, keeping the axes."""
        inputs = [axis for axis in range(weight.dim()) if axis != self.unit_axis]
        return weight.sum(inputs, keepdim=True)


class Layers(TorchFunctionMode):
    """Notes each layer of the sites `values` at its first use, with the signal on either side."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.values = values
        self.layers: dict[str, Layer] = {}
        self.signals: dict[str, tuple[Tensor, Tensor]] = {}
        """The mean square of each layer's input, and the variance of its output."""
        self._views = {id(v): (name, False, v) for name, v in values.items()}
        self._outputs: dict[int, tuple[str, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [*args, *(kwargs or {}).values()]
        if func in _FLIPS | _RESHAPES and id(args[0]) in self._views:
            name, flipped, _ = self._views[id(args[0])]
            if func in _FLIPS or result.squeeze().shape == args[0].squeeze().shape:
                self._views[id(result)] = name, flipped != (func in _FLIPS), result
        elif func in _BY_ROW | _TRANSPOSED:
            self._note(given[0], given[1], result, units_first=func in _BY_ROW)
            self._add_bias(result, given[2:], result)
        elif func in MATMULS and id(given[1]) in self._views:
            self._note(given[0], given[1], result, units_first=False)
        elif func in MATMULS:
            self._note(given[1], given[0], result, units_first=True)
        elif func in _SUMS:
            self._add_bias(given[0], given[1:], result)
            self._add_bias(given[-1], given[:1], result)
        return result

    def _note(self, x: Tensor, weight: Tensor, output: Tensor, *, units_first: bool) -> None:
        name, flipped, _ = self._views.get(id(weight), (None, False, None))
        if name is None or name in self.layers or not self.values[name].dim():
            return
        axis = None if self.values[name].dim() == 1 else int(units_first == flipped)
        self.layers[name] = Layer(name, axis)
        self.signals[name] = x.square().mean(), output.var(correction=0)
        self._outputs[id(output)] = name, output

    def _add_bias(self, product: Any, others: list[Any], output: Tensor) -> None:
        biases = [self._views[id(other)][0] for other in others if id(other) in self._views]
        if id(product) not in self._outputs or not biases:
            return
        layer, bias = self.layers[self._outputs[id(product)][0]], biases[0]
        units = layer.by_unit(self.values[layer.weight]).numel()
        taken = {*self.layers, *(each.bias for each in self.layers.values())}
        if layer.bias is None and bias not in taken and self.values[bias].numel() == units:
            self.layers[layer.weight] = replace(layer, bias=bias)
            self.signals[layer.weight] = self.signals[layer.weight][0], output.var(correction=0)
