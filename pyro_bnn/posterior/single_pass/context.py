"""The settings of one pass, and its correction for errors that positions share."""

import math
from dataclasses import dataclass, field, replace

import torch

from ..tracing.graph import Node
from .moments import Moments, scaled

# Probes are added until a correction rests on this many numbers, up to `_MAX_PROBES`.
_SAMPLES = 64
_MAX_PROBES = 16


@dataclass
class Context:
    first_order: bool = False
    """Whether every operator is linearised at the mean, in place of matching moments."""
    full: bool = False
    """Whether every linear layer gives the covariance between its units, or only the last."""
    exact_probes: bool = False
    """Whether the probes span all of the uncertain values."""
    last_layers: set[Node] = field(default_factory=set)
    probes_wanted: int = 0
    """Set by the pass. If it had fewer, it has to be run again."""

    def level(self, value: Moments, axis: int | None) -> Moments:
        """Correct the variance of a sum over elements that share errors.

        Adding variances would be too low by up to the number of terms. The probes went through the
        same sum with their signs, so their size, averaged over the units on `axis`, sets it.
        """
        width = 1 if axis is None else value.mean.shape[axis]
        self.probes_wanted = max(self.probes_wanted, min(math.ceil(_SAMPLES / width), _MAX_PROBES))
        if value.probes is None:
            return value
        measured = value.probes.square().mean(0)
        if axis is None or (self.exact_probes and value.covariance is None):
            return replace(value, variance=measured, covariance=None)
        carried = value.variance.sum(axis, keepdim=True).clamp_min(torch.finfo(measured.dtype).tiny)
        return scaled(value, measured.sum(axis, keepdim=True) / carried)
