"""Normalisations and softmax, linearised whole.

Each has a Jacobian that is diagonal plus a term of rank one for each statistic that it takes.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...tracing.graph import Node, named_arguments
from ...tracing.record import Recorder
from ..context import Context
from ..moments import (
    Moments,
    Slope,
    by_column,
    chained,
    combine,
    over_probes,
    times,
    total,
    widened,
    with_variance,
)
from .elementwise import gradients, is_elementwise, slopes
from .reductions import axes_of
from .table import rewrite, rule

Form = dict[Node, Slope]
"""A change, as a slope in the source's own element and in each statistic, by their nodes."""


class Statistic(NamedTuple):
    """It changes by the sum of `weight` times the source's change, and acts through `effect`."""

    weight: Tensor
    effect: Slope


def linearised(source: Node, nodes: Sequence[Node], read: Callable[[Node], Any]) -> Moments:
    """The last of `nodes`: elementwise operators on `source`, and reductions over the same axes."""
    value: Moments = read(source)
    points = {source: value.mean}
    axes: tuple[int, ...] = ()
    forms: dict[Node, Form] = {source: {source: 1.0}}
    weights: dict[Node, Tensor] = {}

    def point(node: Node) -> Any:
        return points[node] if node in points else read(node)

    for node in nodes:
        operands = [operand for operand in node.operands if forms.get(operand)]
        form = forms[node] = {}
        if is_elementwise(node) or not operands:
            points[node], found = slopes(node, point, operands)
            for operand, slope in zip(operands, found, strict=False):
                for key, inner in forms[operand].items():
                    form[key] = total([form.get(key), _product(slope, inner)])
        elif node.name in ("expand", "reshape"):  # Of statistics alone.
            points[node], before = node.call(point), point(operands[0])
            for key, slope in forms[operands[0]].items():
                form[key] = node.call({operands[0]: torch.ones_like(before) * slope}.__getitem__)
        else:
            points[node], axes = node.call(point), axes_of(node)
            (gradient,) = gradients(node, point, {operands[0]: point(operands[0])})
            parts = {key: times(gradient, slope) for key, slope in forms[operands[0]].items()}
            weights[node] = total(
                [
                    part if key is source else part.sum(axes, keepdim=True) * weights[key]
                    for key, part in parts.items()
                ]
            )
            form[node] = 1.0
    form = forms[nodes[-1]]
    statistics = [Statistic(weights[key], form[key]) for key in form if key is not source]
    return transformed(value, points[nodes[-1]], form.get(source, 0.0), statistics, axes)


def _product(a: Slope, b: Slope) -> Slope:
    return times(b, a) if isinstance(a, float) else times(a, b)


def transformed(
    value: Moments,
    mean: Tensor,
    slope: Slope,
    statistics: Sequence[Statistic],
    axes: tuple[int, ...],
) -> Moments:
    """`value` through the Jacobian with `slope` on its diagonal, plus the `statistics`."""
    result = combine(mean, [(value, slope)])
    if not statistics:
        return result

    def linear(change: Tensor) -> Tensor:
        indirect = [(change * w).sum(axes, keepdim=True) * effect for w, effect in statistics]
        return total([change * slope, *indirect])

    result = replace(result, probes=over_probes(linear, value))
    if value.covariance is not None and axes == (value.units,):
        axis, ones = axes[0], torch.ones_like(mean)
        jacobian = (ones * slope).movedim(axis, -1).diag_embed()
        for weight, effect in statistics:
            column = (ones * effect).movedim(axis, -1)[..., :, None]
            jacobian = jacobian + column * weight.movedim(axis, -1)[..., None, :]
        covariance = jacobian @ value.covariance @ jacobian.mT
        variance = covariance.diagonal(0, -2, -1).movedim(-1, axis).relu()
        return replace(result, variance=variance, covariance=covariance)
    variance = result.variance
    for weight, effect in statistics:
        weighted = weight * value.variance
        others = [(weighted * w).sum(axes, keepdim=True) * other for w, other in statistics]
        variance = variance + total([weighted * (2 * slope), *others]) * effect
    result = with_variance(result, variance.relu())

    def back(matrix: Tensor) -> Tensor:
        indirect = [
            by_column(weight, mean)(by_column(effect, mean)(matrix).sum(-1, keepdim=True))
            for weight, effect in statistics
        ]
        return total([by_column(slope, mean)(matrix), *indirect])

    return chained(result, value, back) if axes == (-1,) else result


@rule("_softmax", "_safe_softmax", "_log_softmax")
def softmax(
    context: Context, node: Node, x: Moments, dim: int, *args: Any, **kwargs: Any
) -> Moments:
    mean = node.call(lambda _: x.mean)
    axes = (dim % mean.dim() - mean.dim(),)
    if node.name == "_log_softmax":
        return transformed(x, mean, 1.0, [Statistic(mean.exp(), -1.0)], axes)
    return transformed(x, mean, mean, [Statistic(mean, -mean)], axes)


@rewrite("layer_norm", "rms_norm")
def layer_norm(recorder: Recorder, op: Any, *args: Any, **kwargs: Any) -> Tensor:
    named = named_arguments(op, args, kwargs)
    x, axes = named["input"], list(range(-len(named["normalized_shape"]), 0))
    eps = torch.finfo(widened(x).dtype).eps if named["eps"] is None else named["eps"]
    normal = _normalised(x, axes, eps, centre="bias" in named)
    return _affine(normal, named["weight"], named.get("bias"))


@rewrite("group_norm")
def group_norm(recorder: Recorder, op: Any, *args: Any, **kwargs: Any) -> Tensor:
    named = named_arguments(op, args, kwargs)
    x = named["input"]
    groups = x.unflatten(1, (named["num_groups"], -1))
    normal = _normalised(groups, list(range(2, groups.dim())), named["eps"]).reshape(x.shape)
    return _affine(normal, *_by_channel(x, named["weight"], named["bias"]))


@rewrite("batch_norm")
def batch_norm(recorder: Recorder, op: Any, *args: Any, **kwargs: Any) -> Tensor:
    named = named_arguments(op, args, kwargs)
    x = named["input"]
    weight, bias = _by_channel(x, named["weight"], named["bias"])
    if named["training"]:
        return _affine(_normalised(x, [0, *range(2, x.dim())], named["eps"]), weight, bias)
    mean, variance = _by_channel(x, named["running_mean"], named["running_var"])
    return _affine((x - mean) * (variance + named["eps"]).rsqrt(), weight, bias)


@rewrite("_weight_norm")
def weight_norm(recorder: Recorder, op: Any, v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    axes = [axis for axis in range(v.dim()) if axis != dim]
    return v * (v * v).sum(axes, keepdim=True).rsqrt() * g


def _normalised(x: Tensor, axes: list[int], eps: float, *, centre: bool = True) -> Tensor:
    wide = widened(x)
    wide = wide - wide.mean(axes, keepdim=True) if centre else wide
    return (wide * ((wide * wide).mean(axes, keepdim=True) + eps).rsqrt()).to(x.dtype)


def _by_channel(x: Tensor, *vectors: Tensor | None) -> list[Any]:
    return [None if v is None else v.reshape(-1, *[1] * (x.dim() - 2)) for v in vectors]


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias
