"""Class probabilities from Gaussian logits, by MacKay's probit approximation on their differences.

p_k ∝ 1 / Σ_j exp(-(m_k - m_j) / √(1 + π Var(z_k - z_j) / 8)). Only differences enter, so adding a
constant to every logit changes nothing.
"""

import math

import torch
from torch import Tensor

from ..single_pass.moments import Moments

MAX_PAIRED = 128
"""With more classes, each is compared with the likeliest alone."""


def logits(value: Moments, binary: bool) -> Tensor:
    """Logits of the predictive probabilities, up to a constant."""
    mean, variance = value.mean, value.variance
    if binary:
        return mean * _shrinkage(variance)
    if mean.shape[-1] > MAX_PAIRED:
        top, best = mean.max(-1, keepdim=True)
        return (mean - top) * _shrinkage(variance + variance.gather(-1, best))
    apart = variance[..., :, None] + variance[..., None, :]
    if value.covariance is not None and value.units == -1:
        apart = torch.sub(apart, value.covariance, alpha=2).relu()
    differences = (mean[..., None, :] - mean[..., :, None]) * _shrinkage(apart)
    return differences.log_softmax(-1).diagonal(0, -2, -1)


def _shrinkage(variance: Tensor) -> Tensor:
    return torch.add(variance.new_ones(()), variance, alpha=math.pi / 8).rsqrt()
