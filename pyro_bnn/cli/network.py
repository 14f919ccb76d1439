"""The model that the command fits to a table."""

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
    """One hidden layer on standardised columns. It gives logits, or a mean and its log noise."""

    x_mean: Tensor
    x_scale: Tensor

    def __init__(self, x: np.ndarray, hidden: int, classes: int | None) -> None:
        super().__init__()
        self.register_buffer("x_mean", torch.tensor(x.mean(0)))
        self.register_buffer("x_scale", torch.tensor(_spread(x)))
        self.hidden, self.output = nn.Linear(x.shape[1], hidden), nn.Linear(hidden, classes or 1)
        # Units that start as near-linear copies of one another are mostly switched off by a guide.
        nn.init.normal_(self.hidden.weight, std=START_GAIN / x.shape[1] ** 0.5)
        nn.init.normal_(self.hidden.bias, std=START_GAIN)
        # A layer of its own, so that the mean's layer can be integrated out.
        self.noise = None if classes else nn.Linear(hidden, 1)
        if self.noise is not None:
            self.noise.weight.data /= 10
            nn.init.constant_(self.noise.bias, -1.0)

    def forward(self, x: Tensor) -> Tensor:
        features = self.hidden((x - self.x_mean) / self.x_scale).tanh()
        if self.noise is None:
            return self.output(features)
        return torch.cat([self.output(features), self.noise(features)], -1)


class InOwnUnits(likelihoods.Likelihood):
    """Normal noise, from a standardised mean and log noise.

    So every density, error and plot is in the table's units, with nothing to convert afterwards.
    """

    def __init__(self, mean: float, scale: float) -> None:
        super().__init__()
        self.mean, self.scale = mean, scale

    def distribution(self, output: Tensor) -> Any:
        mean, log_noise = output.chunk(2, -1)
        noise = log_noise.exp() + MIN_NOISE
        return dist.Normal(mean * self.scale + self.mean, noise * self.scale)


def table_model(
    x: np.ndarray,
    y: np.ndarray,
    classes: int | None,
    hidden: int,
    seed: int,
    *,
    fixed_prior: bool = False,
) -> BNN:
    """`fixed_prior` is for methods whose point weights would collapse a learned one."""
    with seeded(seed):
        net = TableNetwork(x, hidden, classes)
    prior = {"*": priors.Normal(1.0) if fixed_prior else priors.Hierarchical()}
    if classes:
        return BNN(net.to(_precision(x)), likelihoods.Categorical(), prior=prior)
    # The noise varies from row to row only as far as the data ask.
    varying = priors.Normal() if fixed_prior else priors.Hierarchical(scale=dist.LogNormal(0, 1))
    prior |= {"noise.weight": varying, "noise.bias": priors.Normal(2.0, loc=-1.0)}
    likelihood = InOwnUnits(float(y.mean()), float(_spread(y)))
    return BNN(net.to(_precision(np.column_stack([x, y]))), likelihood, prior=prior)


def _spread(columns: np.ndarray) -> np.ndarray:
    return np.where(np.ptp(columns, axis=0) > 0, columns.std(0), 1)


def _precision(columns: np.ndarray) -> torch.dtype:
    """float32, unless a column's spread lies in digits or exponents that it drops."""
    spread = _spread(columns)
    plain = (abs(columns.mean(0)) < 300 * spread) & (abs(np.log10(spread)) < 9)
    return torch.float32 if plain.all() else torch.float64
