"""What an engine of `svi` optimises, and what it must offer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ..guides import Guide
from ..model.data import Data
from ..model.parameters import Parameters
from ..model.sites import ScaleSites
from ..objectives.elbo import elbo_terms
from .batches import Batches
from .padding import blind_to_padding


@dataclass(frozen=True)
class Training:
    guide: Callable[..., Any]
    parameters: Parameters
    """At the start."""
    batches: Batches
    particles: int
    optimizer: Any
    """The user's, or None for Adam under our schedule."""
    loss: Any
    """A Pyro loss, or None for our ELBO."""
    seed: int
    warm: bool
    """Whether it starts from a posterior, and so is likely to be one of many on growing data."""

    def terms(self, batch: Data, weights: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """One particle's estimate of the loss on all rows, and of its parts, the fit and the KL.

        `weights`, one for each row, take the place of the batches' scale. Padding has zero.
        """
        description = self.batches.dataset.description
        axes, guide, scale = description.scored_axes, self.guide, self.batches.scale
        if weights is not None:
            guide, scale = blind_to_padding(guide, axes, weights), 1.0
        terms = elbo_terms(description.model, guide, batch, axes, training=True, weights=weights)
        fit = terms.rows * scale + terms.other
        return fit + terms.kl, fit, terms.kl

    def given_loss(self, batch: Data) -> Tensor:
        """The user's `loss`, on all rows."""
        description = self.batches.dataset.description
        model = ScaleSites(description.scored_axes, self.batches.scale)(description.model)
        function = getattr(self.loss, "differentiable_loss", self.loss)
        return batch.call(lambda *args, **kwargs: function(model, self.guide, *args, **kwargs))

    def signature(self, parameters: Parameters) -> Tensor:
        """The loss, or its terms, on a few rows and fixed noise. It changes if the program does."""
        dataset, guide = self.batches.dataset, self.guide
        reads_rows = isinstance(guide, Guide) and guide.needs_all_rows
        rows = dataset.data if reads_rows else dataset.description.sample
        with parameters.with_spare_buffers().running(0), torch.enable_grad():
            terms = self.terms(rows) if self.loss is None else [self.given_loss(rows)]
            return torch.stack(list(terms)).detach()


class Engine(Protocol):
    """It is made from the `Training`, the parameters' values, and an earlier `state` or None."""

    def advance(self, start: int, rates: np.ndarray) -> np.ndarray:
        """Step from `start`, once for each row of a learning rate and a weight of the likelihood.

        It returns a row of loss, fit and KL for each step, with the likelihood at full weight.
        It may take fewer steps, though at least one.
        """

    def values(self) -> dict[str, Tensor]:
        """A copy of the parameters' present values."""

    def state(self) -> Any:
        """All else that an engine needs to go on exactly as this one would."""


def is_optax(optimizer: Any) -> bool:
    return hasattr(optimizer, "init") and hasattr(optimizer, "update")


BETAS = (0.9, 0.99)
"""Adam's. Gradients shrink by orders of magnitude early in a fit, so its memory must be short."""
