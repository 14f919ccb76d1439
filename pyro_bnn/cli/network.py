"""The model that the command fits to a table."""

import math
from typing import Any, NamedTuple

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ..model import likelihoods, priors
from ..model.bnn import BNN
from ..runtime import seeded

START_GAIN = 2.5
MANY_INPUTS = 32
"""Beyond these, each input has a prior scale of its own, or a guide takes signal for noise."""
MIN_NOISE = 1e-3
"""As a share of the target's spread. Rows that repeat exactly would draw the noise to zero."""
POINT_METHODS = ("dropout", "laplace")
"""They keep one value of each weight, and would shrink a learned prior or a row's noise to zero."""


class Units(NamedTuple):
    """All that the model takes from a table's rows."""

    x_mean: list[float]
    x_scale: list[float]
    y_mean: float
    y_scale: float
    classes: int | None

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray, classes: int | None) -> "Units":
        target = (0.0, 1.0) if classes else (float(y.mean()), float(_spread(y)))
        return cls(x.mean(0).tolist(), _spread(x).tolist(), *target, classes)

    @property
    def dtype(self) -> torch.dtype:
        """float32, unless a column's spread lies in digits or exponents that it drops."""
        mean, scale = np.array([*self.x_mean, self.y_mean]), np.array([*self.x_scale, self.y_scale])
        plain = (abs(mean) < 300 * scale) & (abs(np.log10(scale)) < 9)
        return torch.float32 if plain.all() else torch.float64


class TableNetwork(nn.Module):
    """One hidden layer on standardised columns. It takes and gives the table's own units.

    So every density, error and plot is in those units too, with nothing to convert afterwards.
    """

    x_mean: Tensor
    x_scale: Tensor
    y_units: Tensor

    def __init__(self, units: Units, hidden: int) -> None:
        super().__init__()
        self.register_buffer("x_mean", torch.tensor(units.x_mean, dtype=units.dtype))
        self.register_buffer("x_scale", torch.tensor(units.x_scale, dtype=units.dtype))
        self.register_buffer("y_units", torch.tensor(units[2:4], dtype=units.dtype))
        self.hidden = nn.Linear(len(units.x_mean), hidden)
        self.output = nn.Linear(hidden, units.classes or 1)

    def features(self, x: Tensor) -> Tensor:
        return self.hidden((x - self.x_mean) / self.x_scale).tanh()

    def mean(self, features: Tensor) -> Tensor:
        return self.output(features) * self.y_units[1] + self.y_units[0]

    def forward(self, x: Tensor) -> Tensor:
        return self.mean(self.features(x))


class VaryingNoise(TableNetwork):
    """It gives a mean and its noise. The two layers are apart, so that `Collapsed` applies."""

    def __init__(self, units: Units, hidden: int) -> None:
        super().__init__(units, hidden)
        self.noise = nn.Linear(hidden, 1)
        self.noise.weight.data /= 10
        nn.init.constant_(self.noise.bias, -1.0)
        # A guide switches off most of the units that start as near-linear copies of one another.
        nn.init.normal_(self.hidden.weight, std=START_GAIN / len(units.x_mean) ** 0.5)
        nn.init.normal_(self.hidden.bias, std=START_GAIN)

    def forward(self, x: Tensor) -> Tensor:
        features = self.features(x)
        noise = (self.noise(features).exp() + MIN_NOISE) * self.y_units[1]
        return torch.cat([self.mean(features), noise], -1)


class GivenNoise(likelihoods.Likelihood):
    """Normal noise, from a mean and a standard deviation."""

    def distribution(self, output: Tensor) -> Any:
        return dist.Normal(*output.chunk(2, -1))


class Network(NamedTuple):
    """All that it takes to build a table's model, and to build it again for a saved fit."""

    units: Units
    hidden: int
    seed: int

    def model_for(self, method: str | None = None) -> BNN:
        """`POINT_METHODS` get a fixed prior and one noise level."""
        units, point = self.units, method in POINT_METHODS
        with seeded(self.seed):
            net = (TableNetwork if units.classes or point else VaryingNoise)(units, self.hidden)
        first = priors.Hierarchical(per_input=len(units.x_mean) > MANY_INPUTS)
        prior: Any = {"*": priors.Hierarchical(), "hidden.*": first}
        likelihood: likelihoods.Likelihood
        if units.classes:
            likelihood = likelihoods.Categorical()
        elif point:
            likelihood = likelihoods.Gaussian(dist.LogNormal(math.log(units.y_scale) - 1, 2.0))
        else:  # The noise's weights have a latent scale, so it varies only as far as the data ask.
            likelihood, prior["noise.bias"] = GivenNoise(), priors.Normal(2.0, loc=-1.0)
        return BNN(net.to(units.dtype), likelihood, prior=priors.Normal(1.0) if point else prior)


def _spread(columns: np.ndarray) -> np.ndarray:
    return np.where(np.ptp(columns, axis=0) > 0, columns.std(0), 1)
