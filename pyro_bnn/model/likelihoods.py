"""Likelihoods: from a network's output to the distribution of the targets.

Axis 0 holds the rows. Further axes, such as pixels or tokens, are independent given the weights.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..distributions.tools import cast, same_but_for_ones
from ..runtime import require_positive

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "Heteroscedastic",
    "Likelihood",
    "Poisson",
    "StudentT",
]

Output = str | int | Callable[[Any], Tensor] | None


class Likelihood(ABC):
    """The base for a likelihood: write `distribution`. The observed site is `"y"`.

    `output` picks the tensor from a structured output: a key or attribute, a position, or a
    function.
    """

    prior_gain = 1.0
    """What multiplies the default prior scale of the network's matrices and kernels."""

    def __init__(self, *, output: Output = None) -> None:
        self.output = output

    @abstractmethod
    def distribution(self, output: Tensor) -> Any:
        """The targets' distribution. It may draw latent sites of its own with `pyro.sample`."""

    def observe(self, distribution: Any, y: Tensor, output: Tensor) -> tuple[Any, Tensor]:
        """The distribution and value to score, for targets that already have the right shape."""
        return distribution, y.to(output.dtype)

    def __call__(self, output: Any, y: Tensor | None = None) -> Tensor:
        output = self._pick(output)
        distribution = self.distribution(output)
        if not distribution.batch_shape:
            raise ValueError(f"the network's output, of shape {tuple(output.shape)}, has no rows")
        if y is not None:
            y = self._align(y, distribution.batch_shape + distribution.event_shape, output)
            distribution, y = self.observe(distribution, y, output)
        rows, *within_row = distribution.batch_shape
        with pyro.plate("data", rows):
            return pyro.sample("y", dist.Independent(distribution, len(within_row)), obs=y)

    def _pick(self, output: Any) -> Tensor:
        fields = list(output) if isinstance(output, Mapping) else getattr(output, "_fields", None)
        found = type(output).__name__ + (f" with the fields {list(fields)}" if fields else "")
        try:
            if callable(self.output):
                output = self.output(output)
            elif isinstance(self.output, str) and not isinstance(output, Mapping):
                output = getattr(output, self.output)
            elif self.output is not None:
                output = output[self.output]
        except (AttributeError, LookupError) as error:
            raise ValueError(f"output={self.output!r} is not in the network's {found}") from error
        if not isinstance(output, Tensor):
            raise TypeError(
                f"the network returns a {found}; pick its tensor with the likelihood's output="
            )
        return output

    def _align(self, y: Tensor, shape: torch.Size, output: Tensor) -> Tensor:
        """Targets may differ from their distribution in axes of size one, and in nothing else."""
        if not same_but_for_ones(y.shape, shape):
            raise ValueError(
                f"y has shape {tuple(y.shape)}, but under {type(self).__name__} the network's "
                f"output of shape {tuple(output.shape)} predicts shape {tuple(shape)}"
            )
        return y.reshape(shape)


class _WithScale(Likelihood):
    def __init__(self, scale: Any = None, *, output: Output = None) -> None:
        super().__init__(output=output)
        if scale is not None and not hasattr(scale, "log_prob"):
            require_positive("scale", scale)
        self.scale = scale

    def _scale(self, output: Tensor) -> Tensor:
        if self.scale is None:
            prior = dist.LogNormal(output.new_full((), -1.0), output.new_full((), 2.0))
        elif hasattr(self.scale, "log_prob"):
            prior = cast(self.scale, output)
        elif isinstance(self.scale, float | int):  # Made on the device, with no copy to it.
            return torch.full((), self.scale, dtype=output.dtype, device=output.device)
        else:
            return torch.as_tensor(self.scale, dtype=output.dtype, device=output.device)
        return pyro.sample("noise_scale", dist.Independent(prior, len(prior.batch_shape)))


class Gaussian(_WithScale):
    """Normal noise of standard deviation `scale`: a number, a tensor, or a prior over it.

    With None it is the latent site `"noise_scale"`, with the prior `LogNormal(-1, 2)`, whose
    central 95% runs from 0.007 to 19.
    """

    def distribution(self, output: Tensor) -> Any:
        return dist.Normal(output, self._scale(output))


class StudentT(_WithScale):
    """Heavy-tailed noise with `df` degrees of freedom, and `scale` as for `Gaussian`."""

    def __init__(self, scale: Any = None, *, df: float = 4.0, output: Output = None) -> None:
        super().__init__(scale, output=output)
        require_positive("df", df)
        self.df = df

    def distribution(self, output: Tensor) -> Any:
        return dist.StudentT(output.new_full((), self.df), output, self._scale(output))


class Heteroscedastic(Likelihood):
    """Normal noise that the network predicts.

    Along `dim`, the output's first half is the mean, and the softplus of its second half, plus
    `min_scale`, is the standard deviation.
    """

    def __init__(self, *, dim: int = -1, min_scale: float = 1e-4, output: Output = None) -> None:
        super().__init__(output=output)
        require_positive("min_scale", min_scale)
        self.dim, self.min_scale = dim, min_scale

    def distribution(self, output: Tensor) -> Any:
        if output.dim() < 2 or output.shape[self.dim] % 2:
            raise ValueError(
                f"Heteroscedastic needs a mean and a scale for each target along dim={self.dim}, "
                f"but the network's output has shape {tuple(output.shape)}"
            )
        mean, raw = output.chunk(2, self.dim)
        return dist.Normal(mean, torch.nn.functional.softplus(raw) + self.min_scale)


class Categorical(Likelihood):
    """Class labels, from logits along `dim`. Labels equal to `ignore_index` are not scored."""

    prior_gain = 2.0

    def __init__(
        self, *, dim: int = -1, ignore_index: int | None = None, output: Output = None
    ) -> None:
        super().__init__(output=output)
        self.dim, self.ignore_index = dim, ignore_index

    def distribution(self, output: Tensor) -> Any:
        if output.dim() < 2 or output.shape[self.dim] < 2:
            raise ValueError(
                f"Categorical needs a logit for each class along dim={self.dim}, but the network's "
                f"output has shape {tuple(output.shape)}; for a single logit use Bernoulli"
            )
        return dist.Categorical(logits=output.movedim(self.dim, -1))

    def observe(self, distribution: Any, y: Tensor, output: Tensor) -> tuple[Any, Tensor]:
        if self.ignore_index is None:
            return distribution, y
        scored = y != self.ignore_index
        return distribution.mask(scored), torch.where(scored, y, 0)


class Bernoulli(Likelihood):
    """Labels of 0 or 1, from logits; several outputs make it multi-label."""

    prior_gain = 2.0

    def distribution(self, output: Tensor) -> Any:
        return dist.Bernoulli(logits=output)


class Poisson(Likelihood):
    """Counts, from the log of their rate."""

    def distribution(self, output: Tensor) -> Any:
        return dist.Poisson(output.exp())
