"""What one draw says about a site: its moments, its distribution function, and fresh values."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions

from ..distributions.tools import unwrap
from ..model.description import Site
from ..model.sites import Message
from .vectorise import Tensors

# More nodes would reach levels that float32 rounds to 1.
_NODES = 10
# Where a distribution has no distribution function, this many values a draw stand in.
STAND_INS = 64
MANY_CLASSES = distributions.Categorical | distributions.OneHotCategorical


class NoMoments(ValueError):
    """The site's distribution cannot give its mean."""


def distribution_of(msg: Message) -> Any:
    """The distribution of each element, in the shape of the site's value."""
    distribution = unwrap(msg["fn"])[0]
    batch = msg["value"].shape[: msg["value"].dim() - len(distribution.event_shape)]
    wider = batch.numel() > distribution.batch_shape.numel()
    return distribution.expand(batch) if wider else distribution


def mean_of(msg: Message, site: Site | None = None) -> Tensor:
    """The mean of an observed site, with class probabilities for classes; else the site's value."""
    if site is not None and site.kind != "observed":
        return msg["value"] * 1.0
    distribution = distribution_of(msg)
    if isinstance(distribution, MANY_CLASSES):
        return distribution.probs
    if isinstance(distribution, distributions.StudentT):  # `vmap` cannot map torch's own moments.
        return distribution.loc.where(distribution.df > 1, torch.nan)
    try:
        return distribution.mean
    except NotImplementedError:
        return _by_quadrature(distribution)[0]


def mean_and_variance(msg: Message) -> tuple[Tensor, Tensor]:
    """Those of an observed site; for classes, of each class's indicator."""
    mean, distribution = mean_of(msg), distribution_of(msg)
    if isinstance(distribution, MANY_CLASSES | distributions.Bernoulli):
        return mean, mean * (1 - mean)
    if isinstance(distribution, distributions.StudentT):
        df, scale = distribution.df, distribution.scale
        factor = torch.where(df > 2, df / (df - 2), torch.inf)
        return mean, (scale.square() * factor).where(df > 1, torch.nan)
    try:
        return mean, distribution.variance
    except NotImplementedError:
        return mean, _by_quadrature(distribution)[1]


def moments_of(msg: Message, site: Site) -> Tensors:
    """`mean` and `variance`; for classes also `entropy`."""
    if site.kind != "observed":
        mean = mean_of(msg, site)
        return {"mean": mean, "variance": torch.zeros_like(mean)}
    (mean, variance), distribution = mean_and_variance(msg), distribution_of(msg)
    binary = isinstance(distribution, distributions.Bernoulli)
    if binary or isinstance(distribution, MANY_CLASSES):
        return {"mean": mean, "variance": variance, "entropy": entropy(mean, binary)}
    return {"mean": mean, "variance": variance}


def entropy(probs: Tensor, binary: bool) -> Tensor:
    terms = -torch.xlogy(probs, probs)
    return terms - torch.xlogy(1 - probs, 1 - probs) if binary else terms.sum(-1)


def rank_of(msg: Message) -> Tensors:
    """The probability of a value `below` the observed one, and of one `at` it."""
    distribution, value = distribution_of(msg), msg["value"]
    try:
        below = distribution.cdf(value)
        return {"below": below, "at": torch.zeros_like(below)}
    except NotImplementedError:
        draws = _stand_ins(distribution)
        return {"below": (draws < value).float().mean(0), "at": (draws == value).float().mean(0)}


def _by_quadrature(distribution: Any) -> tuple[Tensor, Tensor]:
    """The mean and variance, from quantiles. Random values would pass for epistemic variance."""
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(_NODES))
    shape = (-1, *[1] * len(distribution.batch_shape))
    try:
        like = distribution.icdf(torch.tensor(0.5))
        values = distribution.icdf(torch.special.ndtr(nodes).reshape(shape).to(like))
    except NotImplementedError:
        raise NoMoments(
            f"{type(distribution).__name__} has neither moments nor quantiles; predict a "
            "deterministic site with site="
        ) from None
    weights = (weights / weights.sum()).reshape(shape).to(like)
    mean = (weights * values).sum(0)
    return mean, (weights * (values - mean).square()).sum(0)


def _stand_ins(distribution: Any) -> Tensor:
    draw = distribution.rsample if distribution.has_rsample else distribution.sample
    return draw((STAND_INS,)) * 1.0
