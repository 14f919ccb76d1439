"""The network linearised in its weights: its exact Gaussian outputs, and draws of its functions."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...model.data import Data
from ...model.description import Description
from ...model.sites import Message
from ..single_pass.blocks import Block, Diagonal, Kronecker
from ..single_pass.moments import Moments
from ..tracing.graph import Graph, Node
from ..vectorise import Tensors
from .head import roots_of
from .jacobians import Jacobian, Layer, RowJacobians
from .trace import Trace, Traced, Tracer
from .weights import GaussianWeights


def exact_roots(
    jacobians: RowJacobians,
    weights: GaussianWeights,
    description: Description,
    data: Data,
    means: list[Tensor],
    variances: Mapping[int, tuple[Tensor, int | None]],
) -> list[Moments]:
    """The outputs with these `means`, and the covariance `J Σ Jᵀ` within each row."""

    def is_flat(layer: Layer) -> bool:
        blocks = (block for block in weights.blocks if block.shapes.keys() & layer.shapes.keys())
        return layer.positions > 1 or not all(_stays_factored(block, layer) for block in blocks)

    # Backward passes take many more rows at once than can be multiplied out.
    pieces = (
        (function, piece)
        for function, factored in jacobians.over(description, data, lambda _: False)
        for piece in factored.split(function.rows_at_once(is_flat))
    )
    parts, start = [], 0
    for function, jacobian in pieces:
        rows = len(jacobian.values)
        total = jacobian.values.new_zeros(rows, function.size, function.size)
        for block in weights.blocks:
            if block.shapes.keys() & set(function.sites):
                white = _whitened(block, jacobian, function.sites)
                total += white @ white.mT
        for at, (variance, axis) in variances.items():
            own = variance.reshape(1, -1)
            if axis is not None:
                own = variance.narrow(axis, start, rows).movedim(axis, 0).unsqueeze(axis + 1)
                own = own.repeat_interleave(function.copies, axis + 1).reshape(rows, -1)
            total += (jacobian.direct[at] * own[:, None]) @ jacobian.direct[at].mT
        parts.append(total)
        start += rows
    covariance, roots, start = torch.cat(parts), [], 0
    for node, mean in zip(function.outputs, means, strict=True):
        span = slice(start, start := start + node.shape.numel())
        roots.append(_as_moments(covariance[:, span, span], node.shape, mean, function.copies))
    return roots


def _stays_factored(block: Block, layer: Layer) -> bool:
    return isinstance(block, Diagonal | Kronecker) and block.shapes.keys() <= layer.shapes.keys()


def _whitened(block: Block, jacobian: Jacobian, used: list[str]) -> Tensor:
    """Vectors, shaped (row, output, any), whose inner products are the block's share."""
    layer = jacobian.layer_of(next(iter(block.shapes)))
    if layer is None or not _stays_factored(block, layer):
        flat = [
            jacobian.flat(site)
            if site in used
            else jacobian.values.new_zeros(*jacobian.values.shape, s.numel())
            for site, s in block.shapes.items()
        ]
        return block.whiten(torch.cat(flat, -1) if len(flat) > 1 else flat[0])
    inputs, gradients = jacobian.factors[layer]
    inputs = torch.cat([inputs[..., layer.columns(site)] for site in block.shapes], -1)

    def matrix(flat: Tensor) -> Tensor:
        return torch.cat([layer.to_matrix(n, part) for n, part in block.split(flat).items()], 1)

    if isinstance(block, Kronecker):
        same_layout = block.transposed == layer.transposed and len(block.rows) == layer.outputs
        if same_layout and next(iter(block.shapes)) == next(iter(layer.shapes)):
            down, across, variances = block.rows, block.columns, block.variances
        else:
            index = matrix(torch.arange(block.size, device=inputs.device))
            down, across, variances = block.oriented(index)
        inputs, gradients = inputs @ across, gradients @ down
    else:
        variances = matrix(block.marginals)
    if inputs.shape[1] == 1:
        return gradients[:, :, 0] * (inputs.square() @ variances.T).sqrt()
    products = (gradients.mT.flatten(1, 2) @ inputs).unflatten(1, (-1, layer.outputs))
    return products.mul_(variances.sqrt()).flatten(2)


def _as_moments(covariance: Tensor, shape: torch.Size, mean: Tensor, copies: int) -> Moments:
    """From each row's covariance between the elements of `shape`, to the layout of `mean`."""
    rank = mean.dim()
    shape = shape if len(shape) == rank else torch.Size([1] * (rank - len(shape)) + list(shape))
    rows = len(covariance)
    changed = (
        a
        for a in range(rank)
        if shape[a] // copies * rows == mean.shape[a] and shape[a] % copies == 0
    )
    axis = None if rows == copies == 1 else next(changed, None)

    def joined(each: Tensor) -> Tensor:
        if axis is None:
            return each[0]
        own = each.narrow(axis + 1, 0, shape[axis] // copies)
        return own.movedim(0, axis).flatten(axis, axis + 1)

    variance = joined(covariance.diagonal(0, 1, 2).reshape(rows, *shape)).reshape(mean.shape)
    if rank < 2 or axis == rank - 1:
        return Moments(mean, variance)
    size = shape[-1]
    blocks = covariance.unflatten(2, (-1, size)).unflatten(1, (-1, size)).diagonal(0, 1, 3)
    return Moments(mean, variance, -1, joined(blocks.movedim(-1, 1).reshape(rows, *shape, size)))


class LinearisedModel:
    """Runs the model for one draw of the weights, with the network linearised at their mean."""

    def __init__(self) -> None:
        self._graphs: Traced[tuple[Graph, Graph]] = Traced()

    def on(self, tracer: Tracer, data: Data) -> Callable[[Data, Tensors], dict[str, Message]]:
        """For data like these."""

        def make() -> tuple[Trace, tuple[Graph, Graph]]:
            trace = tracer(data, dict)
            roots: list[Node] = [r for msg in trace.result.values() for r in roots_of(msg)]
            roots = [root for root in dict.fromkeys(roots) if root.reads_data]
            body = trace.graph(roots)
            return trace, (body, Graph([*body.inputs, *roots], trace.result))

        body, rest = self._graphs.get(id(tracer.model), data, make)[1]
        weights = tracer.weights

        def run(data: Data, values: Tensors) -> dict[str, Message]:
            tensors, loc = list(data.tensors.values()), tuple(weights.loc.values())
            free = [
                weights.transform(name).inv(values[name]).reshape(mean.shape)
                for name, mean in weights.loc.items()
            ]
            roots: Any = []
            if body.outputs:
                changes = tuple(value - mean for value, mean in zip(free, loc, strict=True))
                found = torch.func.jvp(lambda *w: body(*tensors, *w), loc, changes)
                roots = map(torch.add, found[0], found[1])
            return rest(*tensors, *free, *roots)

        return run
