"""Pooling and interpolation over the last one, two or three axes."""

from typing import Any

import torch
from torch import Tensor

from ...tracing.graph import Node, name_of
from ...tracing.record import Recorder
from ..context import Context
from ..moments import Moments, over_probes
from .reductions import choices
from .table import rewrite, rule

_MAXIMA = (
    *("adaptive_max_pool2d", "adaptive_max_pool3d"),
    *("max_pool2d_with_indices", "max_pool3d_with_indices"),
)
_AVERAGES = (
    *("_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "adaptive_avg_pool2d"),
    *("avg_pool2d", "avg_pool3d"),
)
_INTERPOLATIONS = (
    *("upsample_bicubic2d", "upsample_bilinear2d", "upsample_linear1d", "upsample_trilinear3d"),
    *("_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa"),
)


def _rank(name: str) -> int:
    return next(int(letter) for letter in name if letter.isdigit())


@rewrite(*_MAXIMA)
def max_pool(recorder: Recorder, op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The elements that are largest at the mean."""
    indices, start = recorder.call(op, x, *args, **kwargs)[1], -_rank(name_of(op))
    return recorder.call(take_positions, x, indices, start), indices


def take_positions(x: Tensor, indices: Tensor, start: int) -> Tensor:
    return x.flatten(start).gather(-1, indices.flatten(start)).reshape(indices.shape)


rule(*_MAXIMA)(choices)


@rule(*_AVERAGES, *_INTERPOLATIONS)
def separable(context: Context, node: Node, x: Moments, *args: Any, **kwargs: Any) -> Moments:
    """A linear map that acts on each axis in turn, so its matrices can be read off and squared."""

    def linear(tensor: Tensor) -> Tensor:
        return node.call(lambda _: tensor)

    rank, mean, variance = _rank(node.name), linear(x.mean), x.variance
    sizes, middle = x.mean.shape[-rank:], [size // 2 for size in mean.shape[-rank:]]
    for axis, size in enumerate(sizes):
        shape = [size if other == axis else 1 for other in range(rank)]
        basis = torch.eye(size, dtype=mean.dtype, device=mean.device).reshape(size, 1, *shape)
        line = [slice(None) if other == axis else middle[other] for other in range(rank)]
        matrix = linear(basis.expand(size, 1, *sizes))[(slice(None), 0, *line)]
        if axis:  # Each matrix so read holds the others' row sums, which must count only once.
            matrix = matrix / matrix[:, middle[axis]].sum()
        variance = (variance.movedim(axis - rank, -1) @ matrix.square()).movedim(-1, axis - rank)
    units = x.units if x.units is not None and x.units < -rank else None
    result = Moments(mean, variance, units, None, x.shared, over_probes(linear, x))
    return context.level(result, units) if x.shared else result
