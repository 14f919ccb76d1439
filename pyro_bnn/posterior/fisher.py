"""Outputs of a likelihood, rescaled so that their Jacobian `J` gives the Fisher information `JᵀJ`.

For weights, that is the generalised Gauss-Newton matrix.
"""

import math
from typing import Any

import torch
from torch import Tensor, distributions

from ..distributions.tools import unwrap
from ..model.sites import Message
from .outputs import MANY_CLASSES, distribution_of

_SCORES = 16
"""For a family without a closed form, the score is taken at this many draws."""


def whitened(msg: Message) -> list[Tensor]:
    """Masked elements give zeros, and the site's scale counts."""
    parts = _of_family(distribution_of(msg))
    mask, scale = unwrap(msg["fn"], msg["mask"])[1], msg["scale"]
    if mask is not None:
        parts = [torch.where(mask[..., None], part, 0) for part in parts]
    if isinstance(scale, Tensor):
        element = unwrap(msg["fn"])[0]
        inner = msg["fn"].event_dim - len(element.event_shape) + 1
        return [part * scale.sqrt().reshape(*scale.shape, *[1] * inner) for part in parts]
    return parts if scale == 1 else [part * math.sqrt(scale) for part in parts]


def _of_family(family: Any) -> list[Tensor]:
    """Each has the distribution's batch shape, and one more axis."""
    if isinstance(family, MANY_CLASSES):
        return [2 * (family.logits / 2).exp()]
    if isinstance(family, distributions.Bernoulli):
        logits = family.logits
        parts = [logits * (logits.sigmoid() * (-logits).sigmoid()).sqrt().detach()]
    elif isinstance(family, distributions.Poisson):
        parts = [2 * family.rate.clamp_min(1e-30).sqrt()]
    elif isinstance(family, distributions.Normal | distributions.LogNormal):
        parts = [family.loc / family.scale.detach(), math.sqrt(2) * family.scale.log()]
    elif isinstance(family, distributions.StudentT):
        df, scale = family.df.detach(), family.scale
        parts = [
            family.loc * (((df + 1) / (df + 3)).sqrt() / scale.detach()),
            scale.log() * (2 * df / (df + 3)).sqrt(),
        ]
    else:
        draws = family.sample((_SCORES,)).detach()
        return [family.log_prob(draws).movedim(0, -1) / math.sqrt(_SCORES)]
    return [part[..., None] for part in parts]
