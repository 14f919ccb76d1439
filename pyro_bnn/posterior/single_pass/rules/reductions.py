"""Sums and means, which are exact, and other reductions, linearised."""

from typing import Any

import torch
from torch import Tensor

from ...tracing.graph import Node, name_of, named_arguments
from ...tracing.record import Recorder
from ..context import Context
from ..moments import Moments, combine, over_probes
from .elementwise import gradients
from .table import rewrite, rule

REDUCTIONS = (
    *("amax", "amin", "linalg_vector_norm", "logsumexp", "mean", "norm", "prod", "std", "sum"),
    "var",
)


def axes_of(node: Node) -> tuple[int, ...]:
    """The axes that a reduction runs over, counted from the end."""
    rank = len(node.args[0].shape)
    dims = named_arguments(node.op, node.args, node.kwargs).get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return tuple(sorted(dim % max(rank, 1) - rank for dim in dims))


@rule(*REDUCTIONS)
def reduce(context: Context, node: Node, x: Moments, *args: Any, **kwargs: Any) -> Moments:
    mean, axes = node.call(lambda _: x.mean), axes_of(node)
    if node.name in ("mean", "sum"):
        slope: Any = 1.0 if node.name == "sum" else mean.numel() / x.mean.numel()
    else:
        (slope,) = gradients(node, lambda _: x.mean, {node.args[0]: x.mean})
    terms = combine(x.mean.to(mean), [(x, slope)])

    def add_up(tensor: Tensor) -> Tensor:
        return tensor.sum(axes, keepdim=True).reshape(mean.shape)

    variance, units, covariance = add_up(terms.variance), terms.units, terms.covariance
    if units is not None and units in axes:
        if covariance is not None:
            variance = add_up(covariance.sum(-1).movedim(-1, units)).relu()
        units = covariance = None
    elif units is not None:
        others = [axis - 2 + (axis < units) for axis in axes]
        units += 0 if mean.dim() == x.mean.dim() else sum(axis > units for axis in axes)
        if covariance is not None:
            shape = mean.movedim(units, -1).shape
            covariance = covariance.sum(others).reshape(*shape, shape[-1])
    result = Moments(mean, variance, units, covariance, x.shared, over_probes(add_up, terms))
    over_positions = any(axis != x.units and x.mean.shape[axis] > 1 for axis in axes)
    return context.level(result, units) if x.shared and over_positions else result


@rewrite("var_mean", "std_mean")
def spread_and_mean(recorder: Recorder, op: Any, *args: Any, **kwargs: Any) -> Any:
    named = named_arguments(op, args, kwargs)
    spread = getattr(torch.ops.aten, name_of(op).removesuffix("_mean"))(*args, **kwargs)
    return spread, args[0].mean(named.get("dim"), named.get("keepdim", False))


@rewrite("max", "min", "median", "kthvalue", "sort", "topk")
def select(recorder: Recorder, op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The elements that are chosen at the mean."""
    named, name = named_arguments(op, (x, *args), kwargs), name_of(op)
    if "other" in named:
        return (torch.maximum if name == "max" else torch.minimum)(x, named["other"])
    if "dim" not in named:
        return getattr(x.flatten(), name)(0)[0]
    dim, indices = named["dim"], recorder.call(op, x, *args, **kwargs)[1]
    kept = indices if indices.dim() == x.dim() else indices.unsqueeze(dim)
    return x.gather(dim, kept).reshape(indices.shape), indices


@rule("max", "min", "median", "kthvalue", "sort", "topk")
def choices(context: Context, node: Node, x: Moments, *args: Any, **kwargs: Any) -> Any:
    """Only the indices are read."""
    return node.call(lambda _: x.mean)
