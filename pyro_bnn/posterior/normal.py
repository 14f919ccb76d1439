"""A posterior that is a Gaussian over some sites, with the others held at given values."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..model.dataset import Dataset
from ..model.parameters import Parameters
from ..model.sites import Message
from .diagnostics import Diagnostics
from .evaluation import Runner
from .gaussian.weights import GaussianWeights
from .single_pass.blocks import Block
from .variational import GuidePosterior


class Held(pyro.poutine.messenger.Messenger):
    """Makes constants of the sites in `values`, which no handler further out sees."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.values = dict(values)

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.values and not msg["is_observed"]:
            msg["value"], msg["stop"] = self.values[msg["name"]], True


def holding(model: Callable[..., Any], values: Mapping[str, Tensor]) -> Callable[..., Any]:
    return Held(values)(model) if values else model


def released(model: Any) -> Callable[..., Any]:
    """The model that `holding` was given."""
    is_held = isinstance(model, partial) and model.args and isinstance(model.args[0], Held)
    return model.args[1] if is_held else model


class _Guide:
    """The Gaussian as a Pyro guide."""

    def __init__(self, weights: GaussianWeights) -> None:
        self.weights = weights

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        def noise(index: int, block: Block) -> Tensor:
            zero = self.weights.loc[next(iter(block.shapes))].new_zeros(())
            standard = dist.Normal(zero, 1.0).expand([block.size]).to_event(1)
            return pyro.sample(f"_Gaussian_{index}", standard, infer={"is_auxiliary": True})

        return {
            name: pyro.sample(name, dist.Delta(value, -log_det, event_dim=value.dim()))
            for name, (value, log_det) in self.weights.draw(noise).items()
        }


class GaussianPosterior(GuidePosterior):
    """`model` holds the values `held` already, and `dataset` describes it so."""

    def __init__(
        self,
        model: Callable[..., Any],
        weights: GaussianWeights,
        held: dict[str, Tensor],
        parameters: Parameters,
        dataset: Dataset | None,
        diagnostics: Diagnostics,
        *,
        default_method: str,
    ) -> None:
        super().__init__(model, _Guide(weights), parameters, dataset, diagnostics)
        self._weights, self._held, self._default_method = weights, held, default_method

    @property
    def loc(self) -> dict[str, Tensor]:
        """Each site's value at the Gaussian's centre, those that are held included."""
        centre = {name: self._weights.transform(name)(v) for name, v in self._weights.loc.items()}
        return {name: value.clone() for name, value in (self._held | centre).items()}

    def covariance(self, *sites: str) -> Tensor:
        """The dense covariance of these sites, flattened one after another; by default of all.

        For a constrained site it is in unconstrained space.
        """
        return self._weights.covariance(list(sites or self._weights.loc))

    @cached_property
    def _shapes(self) -> dict[str, torch.Size]:
        weights = self._weights
        return {name: weights.transform(name)(mean).shape for name, mean in weights.loc.items()}

    def _gaussian(self) -> GaussianWeights:
        return self._weights

    @property
    def _runner(self) -> Runner | None:
        return self._predictor.linearised_run if self._weights.linearise else None

    @cached_property
    def _has_density(self) -> bool:
        return not self._held and all(block.log_det.isfinite() for block in self._weights.blocks)


class LaplacePosterior(GaussianPosterior):
    """What `laplace` returns: a Gaussian around trained weights."""

    def __init__(
        self, *args: Any, prior_precision: float | None, log_evidence: float, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._prior_precision, self._log_evidence = prior_precision, log_evidence

    @property
    def prior_precision(self) -> float | None:
        """That of every weight; None where the model's own prior was used."""
        return self._prior_precision

    @property
    def log_evidence(self) -> float:
        """Laplace's estimate of the log marginal likelihood, given every site but the weights.

        For a tuned prior it is the maximum, before any narrowing.
        """
        return self._log_evidence
