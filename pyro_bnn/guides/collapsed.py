"""A guide that integrates a linear output layer out exactly."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..capacity import require_memory
from ..distributions.tools import is_positive
from ..model.data import Data, as_called
from ..model.description import Description
from ..model.snapshot import snapshot
from .base import Guide
from .full_covariance import FullCovariance
from .output_layer import find_output_layer, solve
from .per_unit import PerUnit

MAX_FULL_COVARIANCE = 200
MAX_WITH_KNOWN_SCALES = 1000
"""With known noise and priors, correlations between units go on paying, by tens of nats."""


class Collapsed(Guide):
    """`q(w) · p(a | w, data)`, for an output layer `a` with a normal prior under normal noise.

    Given the other sites `w`, the layer's posterior is normal in closed form. So the free energy
    is that of `q(w)` for the model with `a` integrated out, and still a true bound. The layer and
    its bias are found by themselves, and checked to be linear. The noise and the layer's prior may
    depend on `w`. Every step needs all rows.

    The conditional is that of the data last trained on: a call without gradients, such as
    `Predictive` makes, leaves it alone.

    Args:
        model: The model to fit.
        inner: The guide for the other sites: one of ours, or a function from a model to any guide.
            By default `FullCovariance` for up to 1,000 values, or 200 if some are scales, and
            `PerUnit` beyond.
    """

    needs_all_rows = True

    def __init__(self, model: Callable[..., Any], *, inner: Any = None) -> None:
        super().__init__(model)
        if inner is not None and not callable(inner):
            raise TypeError(f"inner must be a guide, or make one from a model, not {inner!r}")
        if isinstance(inner, Guide) and inner.sites:
            raise ValueError("inner is already set up for all of the model's sites; pass a new one")
        self._make_inner = (inner,)
        self._fitted: Data | None = None

    def setup(self, description: Description) -> None:
        try:
            self.layer = find_output_layer(description)
        except ValueError as error:
            raise ValueError(f"Collapsed does not apply to this model: {error}") from None
        self.layer = replace(self.layer, gain=self.layer.gain.contiguous())
        self.register_buffer("gain", self.layer.gain)  # It was measured at random values.
        self.draw_elements = self.layer.elements(description.rows.count)
        require_memory(
            f"Collapsed on {description.rows.count:,} rows of {self.layer.width:,} features",
            6 * 8 * self.draw_elements,
            self.layer.gain.device,
            "use PerUnit or MeanField, with batch_size=",
        )
        zeros = self.layer.zeros
        model = pyro.poutine.block(pyro.condition(description.model, zeros), hide=list(zeros))
        sites = {name: site for name, site in description.sites.items() if name not in zeros}
        rest = replace(description, model=model, sites=sites)
        (inner,) = self._make_inner
        if inner is None:
            known = not any(is_positive(site.support) for site in rest.latents.values())
            most = MAX_WITH_KNOWN_SCALES if known else MAX_FULL_COVARIANCE
            inner = FullCovariance if rest.size <= most else PerUnit
        self.inner: Any = None
        if rest.latents:
            self.inner = snapshot(inner)[0] if isinstance(inner, Guide) else inner(model)
        if isinstance(self.inner, Guide):
            self.inner.prepare(rest)
            for name in ("patience", "haste", "tempering", "scoring_work", "trains_on_bound"):
                setattr(self, name, getattr(self.inner, name))
            if not isinstance(self.inner, FullCovariance):  # Its noise is small enough with one.
                self.particles = self.inner.particles

    @property
    def lr(self) -> float | None:
        return self.inner.lr if isinstance(self.inner, Guide) else None

    def start_at(self, values: Mapping[str, Tensor]) -> None:
        if isinstance(self.inner, Guide):
            self.inner.start_at(values)

    def draw(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if self._fitted is None or (torch.is_grad_enabled() and (args or kwargs)):
            self._fitted = as_called(args, kwargs)
        rest = {}
        if self.inner is not None:
            drawn = self._fitted.call(getattr(self.inner, "draw", self.inner))
            rest = {name: drawn[name] for name in self.sites if name not in self.layer.zeros}
        sites, features = self.layer.run(self.model, self._fitted, rest)
        if not sites[self.layer.observed]["is_observed"]:
            raise ValueError("Collapsed needs the targets; to predict, call it without gradients")
        mean, tril = self.layer.conditional(sites, features)
        like = self.sites[self.layer.weight].typical
        noise = self.sample_auxiliary(
            "noise", dist.Normal(like.new_zeros(mean.shape), 1).to_event()
        )
        matrix = mean + solve(tril, noise.double(), transposed=True)
        log_det = tril.diagonal(0, -2, -1).log().sum() * (len(mean) // len(tril))
        point = dist.Delta(matrix, log_det.to(like), event_dim=2)
        values = self.layer.unstack(self.sample_auxiliary("layer", point))
        return rest | {name: self.emit(name, value) for name, value in values.items()}
