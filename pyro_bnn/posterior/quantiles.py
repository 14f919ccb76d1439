"""Quantiles over the first axis."""

import math

import torch
from torch import Tensor


def sample_quantiles(samples: Tensor, levels: tuple[float, ...], *, discrete: bool) -> list[Tensor]:
    """Unlike `torch.quantile`, this takes a tensor of any size."""
    ordered = samples.movedim(0, -1).contiguous().sort().values
    quantiles = []
    for level in levels:
        position = level * (len(samples) - 1)
        low = int(position)
        if discrete:
            quantiles.append(ordered[..., round(position)])
        else:
            high = ordered[..., min(low + 1, len(samples) - 1)]
            quantiles.append(torch.lerp(ordered[..., low], high, position - low))
    return quantiles


def normal_mixture_quantile(loc: Tensor, scale: Tensor, level: float) -> Tensor:
    """The quantile of an equal mixture, by bisection between those of its components."""
    each = loc + scale * torch.special.ndtri(loc.new_tensor(level))
    low, high = each.amin(0), each.amax(0)
    width, target = scale * math.sqrt(2), (2 * level - 1) * len(loc)
    for _ in range(24):
        middle = (low + high) / 2
        # `ndtr` is several times slower than `erf`, and makes new tensors on its way.
        below = torch.sub(middle, loc, out=each).div_(width).erf_().sum(0) < target
        low, high = torch.where(below, middle, low), torch.where(below, high, middle)
    return (low + high) / 2
