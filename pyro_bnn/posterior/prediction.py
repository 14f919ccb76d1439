"""The predictive distribution at given inputs."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..distributions.tools import unwrap
from ..model.sites import Message, by_row, element_log_prob
from ..runtime import seeded
from .evaluation import Read, Runs, concatenate
from .outputs import MANY_CLASSES, STAND_INS, distribution_of, entropy, mean_of, moments_of, rank_of
from .quantiles import normal_mixture_quantile, sample_quantiles
from .vectorise import Tensors

# Intervals without a closed form rest on at least this many noisy values.
_INTERVAL_SAMPLES = 8000


class Prediction:
    """The mixture, over a posterior's draws, of one site's distribution.

    The moments are computed at once. Each method passes over the same draws again, so memory does
    not grow with their number. For classes, the class axis comes last.
    """

    method = "sampling"
    """How it was made: `"sampling"`, `"single_pass"` or `"linearised"`."""

    def __init__(self, evaluation: Runs, site: str, with_targets: Callable[[Any], Runs]) -> None:
        self.site = site
        self.draws = evaluation.count
        self._evaluation = evaluation
        self._with_targets = with_targets
        description = evaluation.description
        self._site = description.sites[site]
        self._axis = description.rows.site_axes.get(site)
        self._moments = self._moments_over_draws()

    def __repr__(self) -> str:
        return f"Prediction(site={self.site!r}, shape={tuple(self.mean.shape)}, draws={self.draws})"

    @property
    def mean(self) -> Tensor:
        """The predictive mean; for classes, their probabilities."""
        return self._moments["mean"].clone()

    @property
    def epistemic(self) -> Tensor:
        """The variance of the mean between draws, which more data would shrink."""
        return self._moments["epistemic"].clone()

    @property
    def aleatoric(self) -> Tensor:
        """The noise variance, averaged over draws."""
        return self._moments["variance"].clone()

    @property
    def variance(self) -> Tensor:
        """The sum of `epistemic` and `aleatoric`."""
        return self._moments["epistemic"] + self._moments["variance"]

    def interval(self, prob: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval for a new observation, noise included."""
        if self._site.kind != "observed":
            return self.function_interval(prob)
        if self.is_classes and not self.is_binary:
            raise ValueError(
                "classes have no order, so no interval; use probs or function_interval"
            )
        levels, evaluation = quantile_levels(prob), self._observations
        repeats = 1 if self._is_normal else math.ceil(_INTERVAL_SAMPLES / evaluation.count)

        def read(sites: dict[str, Message]) -> Tensors:
            distribution = distribution_of(sites[self.site])
            if self._is_normal:
                return {"loc": distribution.loc, "scale": distribution.scale}
            return {"samples": distribution.sample((repeats,))}

        def quantiles(chunks: Iterator[Tensors]) -> Tensors:
            found = concatenate(chunks)
            if self._is_normal:
                ends = [normal_mixture_quantile(found["loc"], found["scale"], p) for p in levels]
            else:
                discrete = not self._site.is_continuous
                ends = sample_quantiles(found["samples"].flatten(0, 1), levels, discrete=discrete)
            return dict(zip(("low", "high"), ends, strict=True))

        kept = evaluation.count * repeats
        ends = self._reduce(read, quantiles, kept=kept, evaluation=evaluation.with_copies(repeats))
        return ends["low"], ends["high"]

    def function_interval(self, prob: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval for the mean, without noise."""
        levels = quantile_levels(prob)

        def quantiles(chunks: Iterator[Tensors]) -> Tensors:
            ends = sample_quantiles(concatenate(chunks)["mean"], levels, discrete=False)
            return dict(zip(("low", "high"), ends, strict=True))

        ends = self._reduce(self._read_mean, quantiles, kept=self.draws)
        return ends["low"], ends["high"]

    def log_prob(self, y: Any, *, per_element: bool = False) -> Tensor:
        """The log predictive density of each row of `y`, or of each element taken alone."""
        return log_predictive(self._scored(y), [self.site], per_element=per_element)

    def cdf(self, y: Any) -> Tensor:
        """The predictive probability below each element of `y`, NaN where it is masked.

        A tie is broken at random, so calibrated predictions give uniform values, for counts too.
        """
        evaluation = self._scored(y)

        def read(sites: dict[str, Message]) -> Tensors:
            msg = sites[self.site]
            (distribution, mask), rank = unwrap(msg["fn"], msg["mask"]), rank_of(msg)
            if mask is not None:
                mask = mask.reshape(mask.shape + (1,) * len(distribution.event_shape))
                rank["below"] = torch.where(mask, rank["below"], torch.nan)
            return rank

        copies = 1 if self._is_normal else STAND_INS
        rank = self._reduce(read, _averages, evaluation=evaluation.with_copies(copies))
        with seeded(evaluation.seed):
            return rank["below"] + rank["at"] * torch.rand_like(rank["at"])

    @property
    def is_classes(self) -> bool:
        """Whether the site is categorical or Bernoulli."""
        return self.is_binary or issubclass(self._site.family, MANY_CLASSES)

    @property
    def is_binary(self) -> bool:
        """Whether each element is a label of 0 or 1."""
        return issubclass(self._site.family, torch.distributions.Bernoulli)

    @property
    def probs(self) -> Tensor:
        """The probability of each class; for Bernoulli, that of a 1."""
        if not self.is_classes:
            raise ValueError(f"the site {self.site!r} does not hold classes")
        return self.mean

    @property
    def entropy(self) -> Tensor:
        """The entropy of `probs` in nats: all of the uncertainty."""
        return entropy(self.probs, self.is_binary)

    @property
    def mutual_information(self) -> Tensor:
        """The part of `entropy` that comes from the weights."""
        total = self.entropy
        return (total - self._moments["entropy"]).relu()

    def covariances(self) -> tuple[Tensor, Tensor]:
        """The aleatoric and the epistemic covariance between classes (Kwon et al., 2020).

        For Bernoulli outputs they are between the labels on the last axis.
        """
        single = self.is_binary and self.probs.dim() == 1
        count = self._evaluation.count

        def split(chunks: Iterator[Tensors]) -> Tensors:
            first: Any = 0.0
            second: Any = 0.0
            for chunk in chunks:
                probs = (chunk["mean"][..., None] if single else chunk["mean"]).double()
                first = first + probs.sum(0) / count
                second = second + torch.einsum("t...i,t...j->...ij", probs, probs) / count
            within = second.diagonal(0, -2, -1).diag_embed() if self.is_binary else second
            return {
                "aleatoric": first.diag_embed() - within,
                "epistemic": second - first[..., :, None] * first[..., None, :],
            }

        dtype = self.probs.dtype
        found = self._reduce(self._read_mean, split)
        return found["aleatoric"].to(dtype), found["epistemic"].to(dtype)

    def abstain(self, threshold: float) -> Tensor:
        """True where the likeliest class has a probability below `threshold`."""
        if not 0 <= threshold <= 1:
            raise ValueError(f"threshold is a probability, between 0 and 1, not {threshold!r}")
        probs = self.probs
        return (torch.maximum(probs, 1 - probs) if self.is_binary else probs.amax(-1)) < threshold

    @property
    def _is_normal(self) -> bool:
        return issubclass(self._site.family, torch.distributions.Normal)

    def _read_mean(self, sites: dict[str, Message]) -> Tensors:
        return {"mean": mean_of(sites[self.site], self._site)}

    @property
    def _observations(self) -> Runs:
        """The runs whose mixture is the distribution of a new observation."""
        return self._evaluation

    def _moments_over_draws(self) -> Tensors:
        return self._reduce(lambda sites: moments_of(sites[self.site], self._site), _moments)

    def _require_observed(self) -> None:
        if self._site.kind != "observed":
            raise ValueError(f"the site {self.site!r} is {self._site.kind}, so it has no density")

    def _scored(self, y: Any) -> Runs:
        self._require_observed()
        evaluation = self._with_targets(y)
        evaluation.description.require_values([self.site])
        return evaluation

    def _reduce(
        self,
        read: Read,
        over_draws: Callable[[Iterator[Tensors]], Tensors],
        *,
        kept: int = 0,
        evaluation: Runs | None = None,
    ) -> Tensors:
        """Reduce the draws of each block of rows, of which `kept` at once, and join the blocks."""
        evaluation = evaluation or self._evaluation
        if self._axis is None:
            return over_draws(next(evaluation.blocks(read)))
        value = self._site.typical
        blocks = evaluation.blocks(read, kept * value.numel() // value.shape[self._axis])
        return concatenate(map(over_draws, blocks), self._axis)


def log_predictive(evaluation: Runs, names: list[str], *, per_element: bool = False) -> Tensor:
    """The log of the mean, over draws, of each row's joint density at the sites `names`."""
    description = evaluation.description
    axes = description.rows.site_axes
    description.require_values(names)

    def read(sites: dict[str, Message]) -> Tensors:
        elements = [element_log_prob(sites[name]) for name in names]
        if per_element or names[0] not in axes:
            return {"log_prob": elements[0]}
        rows = [by_row(each, axes[name]) for name, each in zip(names, elements, strict=True)]
        return {"log_prob": torch.stack(rows).sum(0)}

    def log_mean(chunks: Iterator[Tensors]) -> Tensor:
        total = next(chunks)["log_prob"].logsumexp(0)
        for chunk in chunks:
            total = torch.logaddexp(total, chunk["log_prob"].logsumexp(0))
        return total - math.log(evaluation.count)

    blocks = map(log_mean, evaluation.blocks(read))
    if names[0] not in axes:
        return next(blocks)
    return torch.cat(list(blocks), axes[names[0]] if per_element else 0)


def quantile_levels(prob: float) -> tuple[float, float]:
    if not 0 < prob < 1:
        raise ValueError(f"prob must lie between 0 and 1, not {prob!r}")
    return (1 - prob) / 2, (1 + prob) / 2


def _averages(chunks: Iterator[Tensors]) -> Tensors:
    totals: Tensors = {}
    count = 0
    for chunk in chunks:
        for name, value in chunk.items():
            totals[name] = totals.get(name, 0) + value.sum(0, dtype=torch.float64)
        count += len(value)
    return {name: (total / count).to(chunk[name].dtype) for name, total in totals.items()}


def _moments(chunks: Iterator[Tensors]) -> Tensors:
    """The averages, and the variance of the mean, centred on the first chunk to keep digits."""

    def centred() -> Iterator[Tensors]:
        origin = None
        for chunk in chunks:
            origin = chunk["mean"].mean(0) if origin is None else origin
            offset = chunk["mean"] - origin
            yield chunk | {"offset": offset, "square": offset.square()}

    found = _averages(centred())
    found["epistemic"] = (found.pop("square") - found.pop("offset").square()).relu()
    return found
