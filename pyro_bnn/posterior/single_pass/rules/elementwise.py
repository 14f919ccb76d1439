"""Any elementwise operator, linearised: sums, gates, masks and casts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...tracing.graph import Node
from ...tracing.record import Recorder, autograd
from ..context import Context
from ..moments import Moments, Slope, combine, mean_of, with_variance
from .table import rewrite

_COPIES = {"_to_copy", "alias", "clone", "detach", "lift_fresh"}
# Elementwise, though torch does not tag them so.
_UNTAGGED = _COPIES | {
    *("celu", "elu", "floor_divide", "hardshrink", "hardsigmoid", "hardswish", "hardtanh"),
    *("leaky_relu", "masked_fill", "mish", "rsub", "softplus", "softshrink", "threshold"),
}


def is_elementwise(node: Node) -> bool:
    if node.dtype is not None and node.dtype.is_complex:
        return False
    return node.name in _UNTAGGED or torch.Tag.pointwise in getattr(node.op, "tags", ())


def is_affine(node: Node) -> bool:
    """Whether an elementwise operator is affine in its uncertain operands."""
    uncertain = [isinstance(arg, Node) and arg.is_uncertain for arg in node.args]
    if not (node.dtype and node.dtype.is_floating_point):
        return False
    if node.name in _COPIES or node.name in ("add", "neg", "rsub", "sub"):
        return True
    if node.name == "mul":
        return not all(uncertain)
    if node.name == "div":
        return not (uncertain[1] or node.kwargs.get("rounding_mode"))
    return node.name in ("masked_fill", "where") and not uncertain[node.name == "masked_fill"]


def slopes(
    node: Node, read: Callable[[Node], Any], operands: Sequence[Node]
) -> tuple[Tensor, list[Slope]]:
    """An elementwise node's value, and its derivative in each of `operands`."""
    value = node.call(read)
    if not (operands and value.is_floating_point()):
        return value, []
    known = _known_slopes(node, read)
    if known is not None:
        found = [
            [s for arg, s in zip(node.args, known, strict=False) if arg is o] for o in operands
        ]
        return value, [sum(each[1:], each[0]) for each in found]
    points = [read(operand).expand(value.shape) for operand in operands]
    return value, list(gradients(node, read, dict(zip(operands, points, strict=True))))


def gradients(node: Node, read: Callable[[Node], Any], at: dict[Node, Tensor]) -> Sequence[Tensor]:
    """Those of the sum of a node's elements, with some operands `at` other values."""
    with autograd(True), torch.enable_grad():
        at = {operand: point.detach().requires_grad_() for operand, point in at.items()}
        value = node.call(lambda operand: at[operand] if operand in at else read(operand))
        if not value.requires_grad:
            return [torch.zeros_like(point) for point in at.values()]
        ones = torch.ones_like(value)
        return torch.autograd.grad(value, list(at.values()), ones, materialize_grads=True)


def _known_slopes(node: Node, read: Callable[[Node], Any]) -> list[Slope] | None:
    """The commonest derivatives, which autograd would spend more operators on."""
    args, kwargs = node.arguments(read)
    if node.name in _COPIES:
        return [1.0]
    if node.name in ("add", "sub") and len(args) == 2:
        alpha = float(kwargs.get("alpha", 1))
        return [1.0, alpha if node.name == "add" else -alpha]
    if node.name == "mul":
        factors = (arg.to(node.dtype) if isinstance(arg, Tensor) else float(arg) for arg in args)
        return list(factors)[::-1]
    return None


def independent(context: Context, node: Node, read: Callable[[Node], Any]) -> Moments | Tensor:
    """An elementwise operator on values from distinct sources."""
    operands = [operand for operand in node.operands if isinstance(read(operand), Moments)]
    values: list[Moments] = [read(operand) for operand in operands]
    mean, found = slopes(node, lambda operand: mean_of(read(operand)), operands)
    if not found:
        return mean
    result = combine(mean, list(zip(values, found, strict=True)))
    if node.name == "mul" and len(values) == 2 and not context.first_order:
        result = with_variance(result, result.variance + values[0].variance * values[1].variance)
    if not node.reads_data and any(value.mean.numel() < mean.numel() for value in values):
        result = replace(result, shared=True)  # Weights around an uncertain centre or scale.
    return result


@rewrite("copy")
def copy(recorder: Recorder, op: Any, target: Tensor, source: Tensor, *_: Any) -> Tensor:
    return source.to(target.device, target.dtype).expand(target.shape).clone()


@rewrite("fill", "zero")
def fill(recorder: Recorder, op: Any, target: Tensor, value: Any = 0) -> Tensor:
    return torch.zeros_like(target) + value


@rewrite("prelu")
def prelu(recorder: Recorder, op: Any, x: Tensor, weight: Tensor) -> Tensor:
    slope = weight.reshape(-1, *[1] * (x.dim() - 2)) if x.dim() > 1 else weight.reshape(())
    return torch.where(x > 0, x, slope * x)


@rewrite("glu")
def glu(recorder: Recorder, op: Any, x: Tensor, dim: int = -1) -> Tensor:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


@rewrite("log_sigmoid")
def log_sigmoid(recorder: Recorder, op: Any, x: Tensor) -> Tensor:
    return -torch.nn.functional.softplus(-x)


@rewrite("rrelu")
def rrelu(
    recorder: Recorder,
    op: Any,
    x: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
) -> Any:
    return NotImplemented if training else torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
