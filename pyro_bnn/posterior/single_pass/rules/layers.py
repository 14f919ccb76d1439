"""Linear and convolutional layers, products of matrices, and attention."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...tracing.graph import Node, TraceError
from ...tracing.record import Recorder
from ..blocks import FEW_UNITS, Correlated, dense, sandwich
from ..chain import Chain, Step, independent_units
from ..context import Context
from ..moments import Moments, Value, chain_of, mean_of, over_probes, times, total
from .table import rewrite, rule

LAYERS = ("linear", "convolution")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
FUSED = (*_RECURRENT, "scaled_dot_product_attention")
"""`vmap` cannot map the kernels of these."""
_MAX_COVARIANCE = 2**28

aten = torch.ops.aten
Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]
_Use = tuple[Correlated, Tensor, Tensor, Tensor | None]
"""A block, with the arguments of its `through`."""


@rewrite("matmul", "mm", "bmm", "mv", "dot")
def to_layer(recorder: Recorder, op: Any, a: Tensor, b: Tensor) -> Tensor:
    """A product with a matrix or vector that the data do not reach is a linear layer."""

    def is_weight(tensor: Tensor) -> bool:
        return tensor.shape[:-2].numel() == 1 and not recorder.nodes(tensor).reads_data

    left, right = a if a.dim() > 1 else a[None], b if b.dim() > 1 else b[:, None]
    shape = [*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1]]
    shape += b.shape[-1:] if b.dim() > 1 else []
    if is_weight(b):
        product = functional.linear(left, right.reshape(right.shape[-2:]).t())
    elif is_weight(a):
        product = functional.linear(right.mT, left.reshape(left.shape[-2:])).mT
    else:
        product = recorder.call(aten.matmul.default, left, right)
    return product if list(product.shape) == shape else product.reshape(shape)


@rewrite("linear")
def vector_layer(recorder: Recorder, op: Any, x: Tensor, weight: Tensor, bias: Any = None) -> Any:
    if weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return NotImplemented
    return total([x @ weight.t(), bias])


@rewrite("addmm", "addmv", "baddbmm")
def add_product(
    recorder: Recorder, op: Any, bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    product = times(a @ b, float(alpha))
    return product + times(bias, float(beta)) if beta else product


@rewrite("add")
def add_bias(recorder: Recorder, op: Any, a: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
    """`x @ w + b` is one layer, since its weights and bias may be correlated."""
    if args or kwargs or not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return NotImplemented
    for product, other in ((a, b), (b, a)):
        layer, bias = recorder.nodes(product), recorder.nodes(other)
        while layer.name == "reshape":
            layer = layer.args[0]
        if layer.name != "linear" or any(layer.args[2:]) or bias.reads_data:
            continue
        width = layer.shape[-1:]
        fits = width.numel() == 1 or other.shape[-1:] == width == product.shape[-1:]
        if fits and other.numel() == width.numel() and other.dtype == product.dtype:
            result = recorder.call(op, a, b)
            parts = (*layer.args[:2], recorder.nodes(other.reshape(width)))
            node = Node(layer.op, parts, {}, layer.shape, layer.dtype)
            if result.shape != layer.shape:
                parts = (node, list(result.shape))
                node = Node(aten.reshape.default, parts, {}, result.shape, result.dtype)
            recorder.aliases.bind(result, node)
            return result
    return NotImplemented


@rewrite("scaled_dot_product_attention")
def attention(recorder: Recorder, op: Any, *args: Any, **kwargs: Any) -> Tensor:
    """As two products and a softmax, so queries and keys count as well as values."""
    with sdpa_kernel(SDPBackend.MATH):
        return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@rewrite(*_RECURRENT)
def recurrent(recorder: Recorder, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Step by step, in place of a library's fused kernel."""
    backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    before = [backend.enabled for backend in backends]
    try:
        for backend in backends:
            backend.enabled = False
        return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    finally:
        for backend, enabled in zip(backends, before, strict=True):
            backend.enabled = enabled


@rule("linear")
def linear(context: Context, node: Node, x: Value, weight: Value, bias: Any = None) -> Moments:
    result = _bilinear(context, dense, x, weight, bias)
    matrix, incoming = mean_of(weight), x if isinstance(x, Moments) else None
    between = incoming.covariance if incoming and incoming.units == -1 else None
    wanted = context.full or (node in context.last_layers and len(matrix) <= FEW_UNITS)
    if context.full and result.mean.numel() * len(matrix) > _MAX_COVARIANCE:
        raise TraceError(
            f"the covariance of a layer's output of shape {tuple(result.mean.shape)} is too large; "
            "use covariance='diagonal'"
        )
    spread = None if incoming is None or context.first_order else incoming.variance
    spread = spread if spread is None or between is None else between
    uses = _uses(mean_of(x), spread, weight, bias)
    own = total([use[0].through(*use[1:], covariance=wanted) for use in uses])
    chain = chain_of(x)
    if wanted:
        plain = _from_weights(context, dense, x, weight, bias)
        if incoming is not None and between is None and chain is None:
            parts = [sandwich(matrix, incoming.variance, plain)]
        else:
            parts = [] if between is None else [matrix @ between @ matrix.T]
            parts = parts if chain is None else [chain.covariance(matrix)]
            parts += [] if plain is None else [plain.diag_embed()]
        covariance = total([*parts, own])
        covariance = covariance.expand(*result.mean.shape, len(matrix))
        result = replace(result, variance=covariance.diagonal(0, -2, -1), covariance=covariance)
        if (
            between is not None or own is not None or chain is not None
        ):  # Rounding can take these below zero.
            result = replace(result, variance=result.variance.relu())
    else:
        result = replace(result, variance=total([result.variance, own]).expand(result.mean.shape))
        if context.first_order and (uses or chain):
            result = replace(result, chain=_chain(context, result, x, weight, bias, uses))
    positions = result.mean.dim() > 2 and result.mean.shape[1:-1].numel() > 1
    result = replace(result, units=-1, shared=result.shared or positions)
    mixed = incoming is not None and incoming.shared and incoming.units != -1
    tied = isinstance(weight, Moments) and weight.shared
    # Convolutions and attention lose the covariance that a full pass is meant to keep.
    lost = context.full and node in context.last_layers and incoming is not None and incoming.shared
    return context.level(result, -1) if mixed or tied or lost else result


def _chain(
    context: Context, result: Moments, x: Value, weight: Value, bias: Any, uses: Sequence[_Use]
) -> Chain:
    def own_error(use: _Use) -> Step:
        return lambda matrix: use[0].onto(use[1], use[2], matrix.to(result.mean))

    own = list(map(own_error, uses))
    if (plain := _from_weights(context, dense, x, weight, bias)) is not None:
        own.append(independent_units(plain))
    if isinstance(x, Tensor):
        return Chain(result.variance, [], own)
    earlier = chain_of(x) or Chain(x.variance, [], [independent_units(x.variance)])
    mean = mean_of(weight)
    return Chain(result.variance, [(earlier, lambda matrix: matrix.to(mean) @ mean)], own)


@rule("convolution")
def convolution(
    context: Context, node: Node, x: Value, weight: Value, bias: Any, *options: Any
) -> Moments:
    result = _bilinear(context, lambda *parts: aten.convolution(*parts, *options), x, weight, bias)
    blocks = [v.place[0] for v in (weight, bias) if isinstance(v, Moments) and v.place is not None]
    own = None
    if blocks:
        if not is_plain_convolution(node):
            raise blocks[0].refuse()
        known = isinstance(x, Tensor) or context.first_order
        spread = None if known else patches(node, x.variance)  # type: ignore[union-attr]
        uses = _uses(patches(node, mean_of(x)), spread, weight, bias)
        own = total([use[0].through(*use[1:], covariance=False) for use in uses]).movedim(-1, 1)
    variance = total([result.variance, own]).expand(result.mean.shape)
    return replace(result, variance=variance, units=1 - result.mean.dim(), shared=True)


@rule("matmul")
def matmul(context: Context, node: Node, a: Value, b: Value) -> Moments:
    for value in (a, b):
        if isinstance(value, Moments) and value.place is not None:
            raise value.place[0].refuse()
    result = _bilinear(context, lambda left, right, _: left @ right, a, b, None)
    sides = ((a, -1), (b, -2))
    if not result.shared or any(isinstance(v, Moments) and v.units == axis for v, axis in sides):
        return result
    return context.level(replace(result, units=-1), -1)  # As attention does, it mixes positions.


def is_plain_convolution(node: Node) -> bool:
    """Whether it is one matrix applied to patches: neither transposed nor in groups."""
    return not node.args[6] and node.args[8] == 1


def patches(node: Node, x: Tensor) -> Tensor:
    """What a convolution's kernel meets at each position, on a last axis."""
    kernel = node.args[1].shape[2:]
    rank = len(kernel)
    strides, paddings, dilations = (list(o) * (rank // len(o)) for o in node.args[3:6])
    x = functional.pad(x, [side for padding in reversed(paddings) for side in (padding, padding)])
    for size, stride, dilation in zip(kernel, strides, dilations, strict=True):
        # Each window's axis goes last, so the next axis to cut is always as far from the end.
        x = x.unfold(-rank, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x.movedim(-2 * rank - 1, -rank - 1).flatten(-rank - 1)


def _bilinear(context: Context, product: Product, x: Value, weight: Value, bias: Any) -> Moments:
    """All elements taken as independent, and correlated weights as fixed."""
    if isinstance(x, Moments) and x.place is not None:
        raise x.place[0].refuse()
    inputs, matrix = mean_of(x), mean_of(weight)
    mean = product(inputs, matrix, mean_of(bias))
    variance = _from_weights(context, product, x, weight, bias)
    if isinstance(x, Moments):
        inside = variance if product is dense else None
        passed = product(x.variance, matrix * matrix, inside)
        variance = passed if inside is variance else passed + variance
    probes = []
    if isinstance(x, Moments):
        probes.append(over_probes(lambda change: product(change, matrix, None), x))
    if isinstance(weight, Moments):
        probes.append(over_probes(lambda change: product(inputs, change, None), weight))
    if isinstance(bias, Moments):
        trailing = [1] * (matrix.dim() - 2)
        probes.append(over_probes(lambda b: b.reshape(-1, *trailing).expand(mean.shape), bias))
    shared = any(isinstance(value, Moments) and value.shared for value in (x, weight))
    return Moments(mean, variance, shared=shared, probes=total(probes))


def _from_weights(context: Context, product: Product, x: Value, weight: Value, bias: Any) -> Any:
    """The variance that independent weights add, or None."""
    spread, offset = (
        value.variance if isinstance(value, Moments) and value.place is None else None
        for value in (weight, bias)
    )
    if spread is None:
        return None if offset is None else offset.reshape(-1, *[1] * (mean_of(weight).dim() - 2))
    if isinstance(x, Moments) and not context.first_order:
        return product(torch.addcmul(x.variance, x.mean, x.mean), spread, offset)
    return product(mean_of(x) * mean_of(x), spread, offset)


def _uses(mean: Tensor, spread: Tensor | None, weight: Value, bias: Any) -> Sequence[_Use]:
    """Those of a layer's correlated weights. A bias is the weight of an input that is always 1."""
    places: Sequence[tuple[Correlated, Tensor] | None] = [
        value.place if isinstance(value, Moments) else None for value in (weight, bias)
    ]
    first, second = places
    if first and second and first[0] is second[0]:
        index = torch.cat([first[1].flatten(1), second[1][:, None]], 1)
        if spread is not None:
            spread = functional.pad(spread, (0, 1) * (1 + spread.dim() - mean.dim()))
        uses = [(first[0], index, functional.pad(mean, (0, 1), value=1.0), spread)]
    else:
        uses = [(first[0], first[1].flatten(1), mean, spread)] if first else []
        if second:
            uses.append((second[0], second[1][:, None], mean.new_ones([1] * mean.dim()), None))
    for block, index, _, _ in uses:
        if index.numel() != block.size:
            raise block.refuse()
    return uses
