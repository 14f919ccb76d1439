"""Class probabilities from Gaussian logits, by MacKay's probit approximation.

Each logit's distance below the largest shrinks by √(1 + π v / 8), where v is the variance of that
distance. Only differences enter, so adding a constant to every logit changes nothing.

The probit overstates small probabilities, and over many classes those add up to a worse prediction
than ignoring the variance. So no logit gains more on the largest than it does to second order.
"""

import math

import torch
from torch import Tensor

from ..single_pass.moments import Moments


def logits(value: Moments, binary: bool) -> Tensor:
    """Logits of the predictive probabilities, up to a constant."""
    mean, variance = value.mean, value.variance
    if binary:
        return mean * _shrinkage(variance)
    top, best = mean.max(-1, keepdim=True)
    behind, probs = mean - top, mean.softmax(-1)
    apart = variance + variance.gather(-1, best)
    if value.covariance is None or value.units != -1:
        loss = (probs - 0.5) * variance
    else:
        between, classes = value.covariance, torch.arange(mean.shape[-1], device=mean.device)
        with_best = between.flatten(-2).gather(-1, torch.add(classes, best, alpha=mean.shape[-1]))
        apart = torch.sub(apart, with_best, alpha=2).relu()
        loss = torch.sub((between * probs[..., None, :]).sum(-1), variance, alpha=0.5)
    second_order = (loss.gather(-1, best) - loss).relu() + behind
    return torch.minimum(_shrinkage(apart) * behind, second_order)


def _shrinkage(variance: Tensor) -> Tensor:
    return torch.add(variance.new_ones(()), variance, alpha=math.pi / 8).rsqrt()
