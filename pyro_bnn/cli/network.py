"""The model that the command fits to a table."""

import math
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ..model import likelihoods, priors
from ..model.bnn import BNN
from ..runtime import seeded

START_GAIN = 2.5
MIN_NOISE = 1e-3
"""As a share of the target's spread. Rows that repeat exactly would draw the noise to zero."""


class TableNetwork(nn.Module):
    """One hidden layer on standardised columns. It takes and gives the table's own units.

    So every density, error and plot is in those units too, with nothing to convert afterwards.
    """

    x_mean: Tensor
    x_scale: Tensor
    y_units: Tensor

    def __init__(
        self, x: np.ndarray, hidden: int, outputs: int, y_units: tuple[float, float]
    ) -> None:
        super().__init__()
        self.register_buffer("x_mean", torch.tensor(x.mean(0)))
        self.register_buffer("x_scale", torch.tensor(_spread(x)))
        self.register_buffer("y_units", torch.tensor(y_units, dtype=torch.float64))
        self.hidden, self.output = nn.Linear(x.shape[1], hidden), nn.Linear(hidden, outputs)

    def features(self, x: Tensor) -> Tensor:
        return self.hidden((x - self.x_mean) / self.x_scale).tanh()

    def mean(self, features: Tensor) -> Tensor:
        return self.output(features) * self.y_units[1] + self.y_units[0]

    def forward(self, x: Tensor) -> Tensor:
        return self.mean(self.features(x))


class VaryingNoise(TableNetwork):
    """It gives a mean and its noise. The two layers are apart, so that `Collapsed` applies."""

    def __init__(self, x: np.ndarray, hidden: int, y_units: tuple[float, float]) -> None:
        super().__init__(x, hidden, 1, y_units)
        self.noise = nn.Linear(hidden, 1)
        self.noise.weight.data /= 10
        nn.init.constant_(self.noise.bias, -1.0)
        # A guide switches off most of the units that start as near-linear copies of one another.
        nn.init.normal_(self.hidden.weight, std=START_GAIN / x.shape[1] ** 0.5)
        nn.init.normal_(self.hidden.bias, std=START_GAIN)

    def forward(self, x: Tensor) -> Tensor:
        features = self.features(x)
        noise = (self.noise(features).exp() + MIN_NOISE) * self.y_units[1]
        return torch.cat([self.mean(features), noise], -1)


class GivenNoise(likelihoods.Likelihood):
    """Normal noise, from a mean and a standard deviation."""

    def distribution(self, output: Tensor) -> Any:
        return dist.Normal(*output.chunk(2, -1))


def table_model(
    x: np.ndarray,
    y: np.ndarray,
    classes: int | None,
    hidden: int,
    seed: int,
    *,
    point: bool = False,
) -> BNN:
    """Of the rows, it reads only each column's mean and standard deviation.

    With `point` it has a fixed prior and one noise level, for methods that keep a single value of
    each weight. Those would shrink a learned prior, and a noise for each row, to nothing.
    """
    prior: Any = priors.Normal(1.0) if point else priors.Hierarchical()
    units = (0.0, 1.0) if classes else (float(y.mean()), float(_spread(y)))
    dtype = _precision(x if classes else np.column_stack([x, y]))
    with seeded(seed):
        if classes or point:
            net = TableNetwork(x, hidden, classes or 1, units).to(dtype)
            noise = dist.LogNormal(math.log(units[1]) - 1, 2.0)
            likelihood = likelihoods.Categorical() if classes else likelihoods.Gaussian(noise)
            return BNN(net, likelihood, prior=prior)
        # The weights of the noise have a latent scale, so it varies only as far as the data ask.
        prior = {"*": prior, "noise.bias": priors.Normal(2.0, loc=-1.0)}
        return BNN(VaryingNoise(x, hidden, units).to(dtype), GivenNoise(), prior=prior)


def _spread(columns: np.ndarray) -> np.ndarray:
    return np.where(np.ptp(columns, axis=0) > 0, columns.std(0), 1)


def _precision(columns: np.ndarray) -> torch.dtype:
    """float32, unless a column's spread lies in digits or exponents that it drops."""
    spread = _spread(columns)
    plain = (abs(columns.mean(0)) < 300 * spread) & (abs(np.log10(spread)) < 9)
    return torch.float32 if plain.all() else torch.float64
