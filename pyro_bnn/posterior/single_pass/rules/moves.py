"""Operators that only move elements about: reshaping, indexing, joining, padding, embedding."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...tracing.graph import Node, TraceError, leaves, named_arguments, substitute
from ...tracing.record import Recorder
from ..context import Context
from ..moments import Moments, mean_of, over_probes, total, with_diagonal
from .table import rewrite, rule

MOVES = (
    *("cat", "channel_shuffle", "constant_pad_nd", "diag_embed", "diagonal", "embedding", "expand"),
    *("flip", "gather", "im2col", "index", "index_copy", "index_fill", "index_put", "index_select"),
    *("masked_scatter", "masked_select", "permute", "pixel_shuffle", "pixel_unshuffle", "repeat"),
    *("reshape", "roll", "scatter", "select", "select_scatter", "slice", "slice_scatter", "stack"),
    *("t", "take", "take_positions", "transpose", "tril", "triu", "unfold"),
    *(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)),
    *(f"upsample_nearest{rank}d" for rank in (1, 2, 3)),
    *(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
)
_SUMS = ("col2im", "cumsum", "index_add", "scatter_add", "trace")
"""These also add elements up, each with a factor of one."""

Move = Callable[..., Tensor]


@rewrite("reshape", "view", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze")
def reshape(recorder: Recorder, op: Any, *args: Any, **kwargs: Any) -> Tensor:
    """The recorder makes each of these a `reshape`."""
    return recorder.call(op, *args, **kwargs)


@rewrite("split", "split_with_sizes", "unsafe_split")
def split(recorder: Recorder, op: Any, x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    length = x.shape[dim]
    if isinstance(sizes, int):
        sizes = [min(sizes, length - start) for start in range(0, length, sizes)]
    return [x.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


@rewrite("unbind")
def unbind(recorder: Recorder, op: Any, x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@rewrite("embedding_bag")
def embedding_bag(recorder: Recorder, op: Any, *args: Any, **kwargs: Any) -> Any:
    named = named_arguments(op, args, kwargs)
    indices, offsets = named["indices"], named["offsets"]
    if named["mode"] not in (0, 1):  # Neither a sum nor a mean.
        return NotImplemented
    bags = torch.searchsorted(offsets, torch.arange(len(indices)).to(offsets), right=True) - 1
    shares = torch.ones_like(indices, dtype=named["weight"].dtype)
    if named["per_sample_weights"] is not None:
        shares = named["per_sample_weights"]
    if named.get("padding_idx") is not None:
        shares = shares * (indices != named["padding_idx"])
    if named["mode"] == 1:
        shares = (
            shares / shares.new_zeros(len(offsets)).index_add(0, bags, shares).clamp_min(1)[bags]
        )
    rows = torch.nn.functional.embedding(indices, named["weight"]) * shares[:, None]
    sums = rows.new_zeros(len(offsets), rows.shape[1]).index_add(0, bags, rows)
    return sums[: len(offsets) - named["include_last_offset"]], bags, bags, bags


@rule(*MOVES, *_SUMS)
def move(context: Context, node: Node, *args: Any, **kwargs: Any) -> Moments:
    values: list[Moments] = leaves((args, kwargs), Moments)
    op: Any = node.op
    mean = op(*substitute(args, Moments, mean_of), **substitute(kwargs, Moments, mean_of))
    named = named_arguments(op, args, kwargs) if hasattr(op, "_schema") else {}
    if named.get("reduce") or named.get("alpha", 1) != 1:
        raise TraceError(f"a single pass has no rule for {node.name} with reduce= or alpha=")
    if "value" in named and not isinstance(named["value"], Tensor | Moments):  # A filling.
        args, kwargs = (), named | {"value": 0}

    def moved(*parts: Tensor) -> Tensor:
        """The same move of other contents, with zero for whatever is certain."""
        remaining = iter(parts)

        def content(leaf: Any) -> Tensor:
            if isinstance(leaf, Moments):
                return next(remaining)
            return parts[0].new_zeros(leaf.shape) if leaf.is_floating_point() else leaf

        new_args, new_kwargs = substitute((args, kwargs), Moments | Tensor, content)
        return op(*new_args, **new_kwargs)

    shared = any(value.shared for value in values)
    variance = moved(*(value.variance for value in values))
    result = Moments(mean, variance, shared=shared, probes=over_probes(moved, *values))
    adds = node.name in _SUMS or named.get("accumulate")
    for value in values:
        if value.place is not None:
            if adds or len(node.operands) > 1 or "value" in named:
                raise value.place[0].refuse()
            return replace(result, place=(value.place[0], moved(value.place[1])))
    if not node.reads_data and mean.numel() > sum(value.mean.numel() for value in values):
        result = replace(result, shared=True)  # Weights that repeat.
    if not (shared or any(value.covariance is not None for value in values)):
        return result
    if adds:
        same_rank = mean.dim() == values[0].mean.dim()
        units = values[0].units if same_rank and values[0].covariance is None else None
        return context.level(replace(result, units=units), units)
    return _with_units(node, result, values, moved)


def _with_units(node: Node, result: Moments, values: Sequence[Moments], moved: Move) -> Moments:
    """Follow the axis of the units, and their covariance, through the move."""
    first, shape = values[0], result.mean.shape
    units = first.units
    if node.name == "reshape" and units and shape[units:] == first.mean.shape[units:]:
        covariance = first.covariance
        if covariance is not None:
            covariance = covariance.reshape(*result.mean.movedim(units, -1).shape, shape[units])
        return replace(result, units=units, covariance=covariance)
    units = units if node.name == "take_positions" else _follow(values, moved)
    if units is None:
        return result
    parts = [_gathered(v, values, moved, units) for v in values if v.covariance is not None]
    if not parts:
        return replace(result, units=units)
    covariance = with_diagonal(total(parts), result.variance.movedim(units, -1))
    return replace(result, units=units, covariance=covariance)


def _follow(values: Sequence[Moments], moved: Move) -> int | None:
    """The last axis along which the units change, unless it also runs over positions."""
    labels, start = [], 1
    for value in values:
        shape, axis = value.mean.shape, value.units
        if axis is None:
            labels.append(value.mean.new_zeros((), dtype=torch.float32).expand(shape))
            continue
        own = torch.arange(start, start + shape[axis], device=value.mean.device).float()
        labels.append(own.reshape(-1, *[1] * (-axis - 1)).expand(shape))
        start += shape[axis]
    found = moved(*labels)
    if not found.numel():
        return None
    place = [int(index) for index in torch.unravel_index(found.argmax(), found.shape)]
    for axis in range(-1, -found.dim() - 1, -1):
        index: Any = (*place[:axis], slice(None), *place[found.dim() + axis + 1 :])
        line = [label for label in found[index].tolist() if label]
        if len(set(line)) > 1:
            return axis if len(set(line)) == len(line) else None
    return None


def _gathered(value: Moments, values: Sequence[Moments], moved: Move, axis: int) -> Tensor:
    """What `value` gives to the covariance along the result's `axis`."""
    assert value.covariance is not None
    assert value.units is not None
    shape = value.covariance.shape[:-1]
    own = torch.arange(1, shape.numel() + 1, dtype=torch.float64, device=value.mean.device)
    own = own.reshape(shape).movedim(-1, value.units)
    labels = (own if each is value else own.new_zeros(each.mean.shape) for each in values)
    places = moved(*labels).movedim(axis, -1).long() - 1
    a, b, size = places[..., :, None], places[..., None, :], shape[-1]
    together = (a // size == b // size) & (a >= 0)
    return value.covariance.reshape(-1, size)[a, b % size] * together
