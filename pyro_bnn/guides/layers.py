"""Find a model's linear and convolutional layers by watching it run."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..model.description import Description
from ..model.sites import Message, run
from .products import LINEAR_LAYERS, MATMULS, TRANSPOSED_LAYERS

_SUMS = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__}
# Views through which a weight is often used.
_FLIPS = {Tensor.t, torch.t, Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]
_RESHAPES = {Tensor.squeeze, Tensor.unsqueeze, Tensor.reshape, Tensor.view}


@dataclass(frozen=True)
class Layer:
    weight: str
    unit_axis: int | None
    """The weight's axis of output units; None if there is one unit."""
    bias: str | None = None
    groups: int = 1
    """Of a transposed convolution, whose groups share the axis of units."""
    stride: int = 1
    """A transposed convolution's output meets only one in so many of the kernel's entries."""

    @property
    def sites(self) -> list[str]:
        return [self.weight] if self.bias is None or self.groups > 1 else [self.weight, self.bias]

    def join(self, values: Mapping[str, Tensor]) -> Tensor:
        """The values of `sites` as a matrix, with a row for each unit."""
        weight = self._units_first(values[self.weight])
        return torch.cat(
            [weight.reshape(len(weight), -1), *(values[n].reshape(-1, 1) for n in self.sites[1:])],
            1,
        )

    def part(self, matrix: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The inverse of `join`, for values in the shapes of `like`. Leading axes are kept."""
        shape, lead = self._units_first(like[self.weight]).shape, matrix.shape[:-2]
        weight = matrix[..., : shape[1:].numel()].reshape(lead + shape)
        weight = weight.movedim(len(lead), len(lead) + (self.unit_axis or 0))
        parts = zip(self.sites, (weight, matrix[..., -1]), strict=False)
        return {name: value.reshape(lead + like[name].shape) for name, value in parts}

    def _units_first(self, weight: Tensor) -> Tensor:
        return (
            weight.reshape(1, -1) if self.unit_axis is None else weight.movedim(self.unit_axis, 0)
        )

    def by_unit(self, weight: Tensor) -> Tensor:
        """The sum over each unit's inputs, as a vector."""
        if self.unit_axis is None:
            return weight.sum().reshape(1)
        if self.unit_axis == 0:
            return weight.reshape(len(weight), -1).sum(1)
        grouped = weight.unflatten(0, (self.groups, -1)).movedim(self.unit_axis + 1, 1)
        return grouped.flatten(2).sum(2).flatten() / self.stride

    def to_weights(self, units: Tensor, shape: torch.Size) -> Tensor:
        """Each unit's value for each of its weights, in a shape that broadcasts."""
        if self.groups > 1:
            rows = units.reshape(self.groups, -1).repeat_interleave(shape[0] // self.groups, 0)
            return rows.reshape(rows.shape + (1,) * (len(shape) - 2))
        return units.reshape([-1 if axis == self.unit_axis else 1 for axis in range(len(shape))])


def find_layers(
    description: Description, names: Collection[str]
) -> tuple[dict[str, Layer], dict[str, Message]]:
    """The layers among these sites, and a run in which what a site affects has a gradient."""
    latents = description.latents
    values = {name: site.typical.clone().requires_grad_() for name, site in latents.items()}
    with torch.enable_grad(), pyro.poutine.block(), Layers({n: values[n] for n in names}) as found:
        sites = run(description.model, description.sample, values)
    return found.layers, sites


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
            if result.squeeze().shape[:: -1 if func in _FLIPS else 1] == args[0].squeeze().shape:
                self._views[id(result)] = name, flipped != (func in _FLIPS), result
        elif func in LINEAR_LAYERS:
            self._note(given[0], given[1], result, axis=0)
            self._add_bias(result, given[2:], result)
        elif func in TRANSPOSED_LAYERS:
            stride = dict(enumerate(args)).get(3, (kwargs or {}).get("stride", 1))
            axes = given[1].dim() - 2
            stride = math.prod(stride) if isinstance(stride, Sequence) else stride**axes
            groups = result.shape[-axes - 1] // given[1].shape[1]
            self._note(given[0], given[1], result, axis=1, groups=groups, stride=stride)
            self._add_bias(result, given[2:], result)
        elif func in MATMULS and id(given[1]) in self._views:
            self._note(given[0], given[1], result, axis=-1)
        elif func in MATMULS:
            self._note(given[1], given[0], result, axis=-2)
        elif func in _SUMS:
            self._add_bias(given[0], given[1:], result)
            self._add_bias(given[-1], given[:1], result)
        return result

    def _note(self, x: Tensor, weight: Tensor, output: Tensor, *, axis: int, **layout: Any) -> None:
        """`axis` holds the units in `weight`, which may be a view of the site's value."""
        name, flipped, _ = self._views.get(id(weight), (None, False, None))
        if name is None or name in self.layers:
            return
        unit_axis = axis if layout else None
        if not layout and weight.dim() > 1 and weight.shape[axis] > 1:
            # A view keeps the axes that are longer than one, though a flip turns their order.
            stored = [i for i, size in enumerate(self.values[name].shape) if size > 1]
            place = sum(size > 1 for size in weight.shape[:axis])
            unit_axis = stored[-1 - place if flipped else place]
        self.layers[name] = Layer(name, unit_axis, **layout)
        if x.layout == torch.strided:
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
            if (signal := self.signals.get(layer.weight)) is not None:
                self.signals[layer.weight] = signal[0], output.var(correction=0)
