"""Priors over a network's weights. Any Pyro distribution serves as one too.

With `scale=None`, a tensor's scale is `1 / sqrt(fan_in)`, which keeps the signal's size from layer
to layer. Biases, embeddings and other vectors have a fan-in of one. Logits must grow well beyond
one to be confident, so a classifier's matrices and kernels get twice that scale.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import pyro.distributions as dist
from torch import Tensor

from ..distributions import NormalScaleMixture
from ..distributions.tools import cast
from ..runtime import require_positive

__all__ = ["Hierarchical", "Laplace", "Normal", "Prior", "ScaleMixture", "StudentT", "Weight"]


@dataclass(frozen=True)
class Weight:
    """What a prior may know of the tensor that it is for."""

    value: Tensor
    """The network's own value, for its shape, type and device."""
    fan_in: int
    scale: float
    """The default for this fan-in and likelihood."""
    layer_latent: Callable[[str, Any], Tensor]
    """`layer_latent(name, distribution)` draws a site that the layer's tensors share."""

    def number(self, value: float | Tensor) -> Tensor:
        """`value` in the tensor's type and on its device."""
        return value.to(self.value) if isinstance(value, Tensor) else self.value.new_full((), value)


class Prior(ABC):
    """The base for a prior that depends on the layer."""

    @abstractmethod
    def distribution(self, weight: Weight) -> Any:
        """A distribution that broadcasts to the weight's shape."""


@dataclass(frozen=True)
class _LocationScale(Prior):
    scale: float | Tensor | None = None
    _: KW_ONLY
    loc: float | Tensor = 0.0

    def __post_init__(self) -> None:
        if self.scale is not None:
            require_positive("scale", self.scale)

    def _parameters(self, weight: Weight) -> tuple[Tensor, Tensor]:
        scale = weight.scale if self.scale is None else self.scale
        return weight.number(self.loc), weight.number(scale)


class Normal(_LocationScale):
    """Independent normal weights; `scale` is the standard deviation."""

    def distribution(self, weight: Weight) -> Any:
        return dist.Normal(*self._parameters(weight))


class Laplace(_LocationScale):
    """Independent Laplace weights, which favour sparse layers."""

    def distribution(self, weight: Weight) -> Any:
        return dist.Laplace(*self._parameters(weight))


@dataclass(frozen=True)
class StudentT(_LocationScale):
    """Independent heavy-tailed weights, with `df` degrees of freedom."""

    _: KW_ONLY
    df: float = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("df", self.df)

    def distribution(self, weight: Weight) -> Any:
        return dist.StudentT(weight.number(self.df), *self._parameters(weight))


@dataclass(frozen=True, kw_only=True)
class ScaleMixture(Prior):
    """`weight · N(0, wide²) + (1 - weight) · N(0, narrow²)`, after Blundell et al. (2015).

    By default `wide` is scaled by fan-in, and `narrow` is a tenth of `wide`.
    """

    wide: float | None = None
    narrow: float | None = None
    weight: float = 0.5

    def __post_init__(self) -> None:
        for name in ("wide", "narrow"):
            if getattr(self, name) is not None:
                require_positive(name, getattr(self, name))
        if not 0 < self.weight < 1:
            raise ValueError(f"weight must lie between 0 and 1, not {self.weight!r}")

    def distribution(self, weight: Weight) -> Any:
        wide = self.wide or weight.scale
        narrow = self.narrow or wide / 10
        return NormalScaleMixture(
            weight.number(self.weight), weight.number(wide), weight.number(narrow)
        )


@dataclass(frozen=True, kw_only=True)
class Hierarchical(Prior):
    """Normal weights of the default scale times `s`, with one latent `s` for each layer.

    The site of `s` is `"<layer>.prior_scale"`. Its prior `scale` is `LogNormal(0, 1)` by default.

    With `per_input`, a matrix or kernel also has a factor for each input, along its axis 1. That
    is `"<layer>.input_scale"`, under `LogNormal(0, 1)`; it lets a layer ignore most of its inputs.
    """

    scale: Any = None
    per_input: bool = False

    def __post_init__(self) -> None:
        if self.scale is not None and not hasattr(self.scale, "log_prob"):
            raise TypeError(f"scale must be a distribution over the scale, not {self.scale!r}")

    def distribution(self, weight: Weight) -> Any:
        zero, one = weight.number(0.0), weight.number(1.0)
        hyperprior = dist.LogNormal(zero, one) if self.scale is None else cast(self.scale, zero)
        scale = weight.layer_latent("prior_scale", hyperprior)
        if self.per_input and weight.value.dim() > 1:
            each = dist.LogNormal(zero, one).expand(weight.value.shape[1:2]).to_event(1)
            factors = weight.layer_latent("input_scale", each)
            scale = scale * factors.reshape(-1, *[1] * (weight.value.dim() - 2))
        return dist.Normal(zero, scale * weight.scale)


class Fixed(Prior):
    """A Pyro distribution as a prior."""

    def __init__(self, distribution: Any, like: Tensor) -> None:
        self.given = cast(distribution, like)

    def distribution(self, weight: Weight) -> Any:
        return self.given
