"""Each row's Jacobian in the weights, with that of a layer kept as its two factors.

The model is traced on one row and mapped over the rest. A layer's Jacobian is the sum, over
positions, of the gradient at its outputs times its inputs.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ...model.data import Data
from ...model.description import BLOCK_ELEMENTS, Description
from ...model.sites import Message
from ..single_pass.rules.layers import LAYERS, is_plain_convolution, patches
from ..tracing.graph import Graph, Node, Reads, TraceError, leaves
from .trace import Trace, Traced, Tracer
from .weights import random_signs

MAX_EXACT_OUTPUTS = 128
"""Each output of a row takes a backward pass."""
_PROJECTIONS = 16


@dataclass(frozen=True, eq=False)
class Layer:
    """A linear or convolutional layer on the data, whose weight nothing else uses."""

    node: Node
    shapes: dict[str, torch.Size]
    """Its weight's site, and any bias's."""
    transposed: bool

    @property
    def outputs(self) -> int:
        return self.node.args[1].shape[0]

    @property
    def inputs(self) -> int:
        """With one for a bias."""
        return sum(shape.numel() for shape in self.shapes.values()) // self.outputs

    @property
    def positions(self) -> int:
        return self.node.shape.numel() // self.outputs

    @property
    def has_tokens(self) -> bool:
        """Whether it is a linear layer at several positions, of which the outputs may skip some."""
        return self.node.name == "linear" and self.positions > 1

    def columns(self, site: str) -> slice:
        """Those of the inputs that a site multiplies."""
        width = self.inputs - len(self.shapes) + 1
        return slice(0, width) if site == next(iter(self.shapes)) else slice(width, None)

    def to_matrix(self, site: str, flat: Tensor) -> Tensor:
        flipped = self.transposed and self.columns(site).start == 0
        return flat.reshape(-1, self.outputs).T if flipped else flat.reshape(self.outputs, -1)

    def to_flat(self, site: str, matrices: Tensor) -> Tensor:
        flipped = self.transposed and self.columns(site).start == 0
        return (matrices.mT if flipped else matrices).flatten(-2)


@dataclass(frozen=True)
class Jacobian:
    """Of some rows, with their outputs on the axis after them."""

    values: Tensor
    factors: dict[Layer, tuple[Tensor, Tensor]]
    """A layer's inputs (row, position, input) and gradients (row, output, position, unit).

    Tokens that no row's outputs read are left out.
    """
    direct: dict[str | int, Tensor]
    """The flat gradient in each other site, and in each uncertain input by its position."""
    extras: list[Tensor]
    """Values that came out of the same pass."""

    def layer_of(self, site: str) -> Layer | None:
        return next((layer for layer in self.factors if site in layer.shapes), None)

    def split(self, size: int) -> Iterator["Jacobian"]:
        """In parts of at most `size` rows."""
        for start in range(0, len(self.values), size):
            rows = slice(start, start + size)
            factors = {
                layer: _read_tokens(layer, inputs[rows], gradients[rows])
                for layer, (inputs, gradients) in self.factors.items()
            }
            direct = {name: gradient[rows] for name, gradient in self.direct.items()}
            yield Jacobian(self.values[rows], factors, direct, [x[rows] for x in self.extras])

    def flat(self, site: str) -> Tensor:
        layer = self.layer_of(site)
        if layer is None:
            return self.direct[site]
        inputs, gradients = self.factors[layer]
        products = gradients.mT.flatten(1, 2) @ inputs[..., layer.columns(site)]
        return layer.to_flat(site, products.unflatten(1, (-1, layer.outputs)))


class RowFunction:
    """Some nodes of a trace of one row, or of all rows where they cannot be taken apart."""

    def __init__(self, trace: Trace, outputs: list[Node], extras: list[Node], copies: int) -> None:
        self.outputs, self.copies = outputs, copies
        self.size = sum(node.shape.numel() for node in outputs)
        self.graph = trace.graph(outputs)
        self._with_extras = trace.graph([outputs, extras])
        self.layers = find_layers(trace, self.graph)
        used = {operand for node in self.graph for operand in node.operands} | set(outputs)
        self.sites = [name for name, node in trace.weights.items() if node in used]
        """Those that the outputs depend on."""
        self._weights = trace.weights

    def rows_at_once(self, flat: Callable[[Layer], bool]) -> int:
        """How many fit in a block, if the layers that are `flat` will be multiplied out."""
        factored = {site for layer in self.layers if not flat(layer) for site in layer.shapes}
        passes = self.size if self.size <= MAX_EXACT_OUTPUTS else _PROJECTIONS
        kept = sum(
            node.shape.numel() for node in self.graph if node.is_uncertain and node.reads_data
        )
        kept += sum(each.positions * (each.inputs + passes * each.outputs) for each in self.layers)
        sizes = [self._weights[site].shape.numel() for site in self.sites if site not in factored]
        return max(1, BLOCK_ELEMENTS // ((kept + passes * sum(sizes)) // 2 + 1))

    def jacobian(
        self,
        loc: Mapping[str, Tensor],
        tensors: list[Tensor],
        mapped: list[bool],
        noisy: Collection[int],
        seed: int,
    ) -> Jacobian:
        """`mapped` tensors have the rows on a new first axis. Many outputs are mixed at random."""
        rows = next((len(t) for t, is_mapped in zip(tensors, mapped, strict=True) if is_mapped), 1)
        factored = {site for layer in self.layers for site in layer.shapes}
        like = next(iter(loc.values()))

        def each_row(tensor: Tensor) -> Tensor:
            return tensor.expand(rows, *tensor.shape)

        own: dict[Any, Tensor] = {
            name: each_row(loc[name]) for name in self.sites if name not in factored
        }
        own |= {at: tensors[at] if mapped[at] else each_row(tensors[at]) for at in noisy}
        taps = {
            x.node: like.new_zeros((), dtype=x.node.dtype).expand(rows, *x.node.shape)
            for x in self.layers
        }
        sources = [tensor.detach().requires_grad_() for tensor in (*taps.values(), *own.values())]

        def row(tensors: list[Tensor], sources: list[Tensor], zero: Tensor) -> Any:
            given = dict(zip([*taps, *own], sources, strict=True))
            seen = {}

            def step(node: Node, read: Callable[[Node], Any]) -> Any:
                if node.reads & Reads.RANDOM and node.name.endswith("_"):
                    # It fills a tensor, of which `vmap` needs one for each row.
                    return node.call(lambda each: read(each) + zero.to(read(each)))
                if node not in given:
                    return node.call(read)
                seen[node] = read(node.args[0])
                return node.call(read) + given[node]

            values = [given.get(at, tensor) for at, tensor in enumerate(tensors)]
            values += [given.get(name, loc[name]) for name in self._weights]
            outputs, extras = self._with_extras.run(values, step)
            flat = torch.cat([each.reshape(-1) for each in outputs])
            return flat, [seen[node] for node in taps], extras

        with torch.enable_grad():
            values, inputs, extras = _over_rows(row, tensors, mapped, sources)
        if self.size <= MAX_EXACT_OUTPUTS:
            directions = torch.eye(self.size)[:, None].to(values).expand(-1, rows, -1)
        else:
            directions = random_signs(_PROJECTIONS, *values.shape, seed=seed).to(values)
            directions /= _PROJECTIONS**0.5
        passes = [
            torch.autograd.grad(values, sources, each, retain_graph=True, materialize_grads=True)
            for each in directions
        ]
        gradients = [torch.stack(parts, 1) for parts in zip(*passes, strict=True)]
        factors = {
            layer: _factors(layer, x.detach(), gradient)
            for layer, x, gradient in zip(self.layers, inputs, gradients, strict=False)
        }
        flat = (each.reshape(*each.shape[:2], -1) for each in gradients[len(taps) :])
        direct = dict(zip(own, flat, strict=True))
        return Jacobian(values.detach(), factors, direct, [each.detach() for each in extras])


def _over_rows(row: Any, tensors: list[Tensor], mapped: list[bool], sources: list[Tensor]) -> Any:
    zeros, axes = torch.zeros(len(sources[0])), [0 if each else None for each in mapped]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return torch.vmap(row, (axes, 0, 0), randomness="different")(tensors, sources, zeros)
    except RuntimeError:  # Not every operator can be mapped; a real fault recurs in the loop.
        results = []
        for index, zero in enumerate(zeros):
            own = [t[index] if each else t for t, each in zip(tensors, mapped, strict=True)]
            results.append(row(own, [source[index] for source in sources], zero))
        return pytree.tree_map(lambda *parts: torch.stack(parts), *results)


def _factors(layer: Layer, inputs: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    if layer.node.name == "convolution":
        inputs, gradients = patches(layer.node, inputs), gradients.movedim(3, -1)
    inputs = inputs.reshape(len(inputs), layer.positions, -1)
    gradients = gradients.reshape(*gradients.shape[:2], layer.positions, layer.outputs)
    inputs, gradients = _read_tokens(layer, inputs, gradients)
    if len(layer.shapes) > 1:
        inputs = torch.nn.functional.pad(inputs, (0, 1), value=1.0)
    return inputs, gradients


def _read_tokens(layer: Layer, inputs: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    if layer.has_tokens and 0 < (read := gradients.any(-1).any(1).any(0)).sum() < len(read):
        return inputs[:, read], gradients[:, :, read]
    return inputs, gradients


def find_layers(trace: Trace, graph: Graph) -> list[Layer]:
    uses = Counter(leaves([[node.args for node in graph], graph.outputs], Node))
    names = {node: name for name, node in trace.weights.items()}

    def site_of(node: Node | None) -> tuple[Node, bool] | None:
        """The site that a node is, and whether it is transposed."""
        flipped = False
        while node is not None and uses[node] == 1:
            if node in names:
                return node, flipped
            if node.name in ("t", "transpose", "permute") and len(node.shape) == 2:
                if node.name != "t" and node.call(lambda n: torch.empty(2, 3)).shape == (2, 3):
                    return None
                flipped = not flipped
            elif node.name != "reshape" or node.args[0] not in names:
                return None
            node = node.args[0]
        return None

    layers = []
    for node in graph:
        if node.name not in LAYERS or not node.args[0].reads_data:
            continue
        weight, bias = map(site_of, (*node.args, None)[1:3])
        if weight and (node.name == "linear" or is_plain_convolution(node)):
            sites = [each[0] for each in (weight, bias) if each]
            layers.append(Layer(node, {names[site]: site.shape for site in sites}, weight[1]))
    return layers


class RowJacobians:
    """From what `read` gives, `outputs` picks the nodes to differentiate, and any extras."""

    def __init__(
        self,
        tracer: Tracer,
        read: Callable[[dict[str, Message]], Any],
        outputs: Callable[[Any], tuple[list[Node], list[Node]]],
        *,
        noisy: Collection[str] = (),
        draws: bool = False,
    ) -> None:
        self._tracer, self._read, self._outputs = tracer, read, outputs
        self._noisy, self._draws = noisy, draws
        self._functions: Traced[RowFunction] = Traced()

    def function(self, description: Description, data: Data) -> tuple[Trace, RowFunction]:
        """For the first row of `data`."""
        axes = description.rows.input_axes

        def make(copies: int = 1) -> tuple[Trace, RowFunction]:
            rows = data.take(axes, torch.zeros(copies, dtype=torch.long))
            try:
                trace = self._tracer(
                    rows,
                    self._read,
                    noisy=self._noisy,
                    draws=self._draws,
                    any_data=True,
                    unfused=True,
                )
            except (IndexError, RuntimeError, ValueError) as error:
                if copies > 1 or not axes or isinstance(error, TraceError):
                    raise
                return make(2)  # The model squeezes a lone row away, so it gets that row twice.
            return trace, RowFunction(trace, *self._outputs(trace.result), copies)

        return self._functions.get(None, data.take(axes, torch.zeros(1, dtype=torch.long)), make)

    def over(
        self, description: Description, data: Data, flat: Callable[[Layer], bool], seed: int = 0
    ) -> Iterator[tuple[RowFunction, Jacobian]]:
        """The rows in order, a few at a time. `flat` tells which layers will be multiplied out."""
        axes = description.rows.input_axes
        noisy = [at for at, name in enumerate(data.tensors) if name in self._noisy]
        trace, function = self.function(description, data)
        size = 1 if trace.guards else function.rows_at_once(flat)
        for rows in torch.arange(description.count_rows(data) if axes else 1).split(size):
            with torch.inference_mode(False):
                part = data.take(axes, rows)
                if trace.guards:  # Each row may take its own path through the model.
                    function = self.function(description, part)[1]
                tensors = [
                    _one_each(tensor, axes[name], function.copies)
                    if name in axes
                    else tensor.clone()
                    for name, tensor in part.tensors.items()
                ]
                mapped = [name in axes for name in part.tensors]
                with self._tracer.parameters.running(seed + int(rows[0])):
                    loc = self._tracer.weights.loc
                    jacobian = function.jacobian(loc, tensors, mapped, noisy, seed + int(rows[0]))
            yield function, jacobian


def _one_each(tensor: Tensor, axis: int, copies: int) -> Tensor:
    """The rows on a new first axis, each in the shape that the model takes."""
    rows = tensor.movedim(axis, 0).unsqueeze(axis + 1)
    return (rows if copies == 1 else rows.repeat_interleave(copies, axis + 1)).contiguous()
