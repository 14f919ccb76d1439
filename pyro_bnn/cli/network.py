"""The model that the command fits to a table."""

import math

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ..model import likelihoods, priors
from ..model.bnn import BNN
from ..runtime import seeded


class TableNetwork(nn.Module):
    """One hidden layer on standardised columns. It takes and gives the table's own units.

    So every density, error and plot is in those units too, with nothing to convert afterwards.
    """

    x_mean: Tensor
    x_scale: Tensor

    def __init__(self, x: np.ndarray, hidden: int, outputs: int, mean: float, scale: float) -> None:
        super().__init__()
        self.register_buffer("x_mean", torch.tensor(x.mean(0)))
        self.register_buffer("x_scale", torch.tensor(np.where(np.ptp(x, axis=0) > 0, x.std(0), 1)))
        self.y_mean, self.y_scale = mean, scale
        self.hidden, self.output = nn.Linear(x.shape[1], hidden), nn.Linear(hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        features = self.hidden((x - self.x_mean) / self.x_scale).tanh()
        return self.output(features) * self.y_scale + self.y_mean


def table_model(
    x: np.ndarray,
    y: np.ndarray,
    classes: int | None,
    hidden: int,
    seed: int,
    *,
    fixed_prior: bool = False,
) -> BNN:
    """It is float64, since a column's spread may lie in digits that float32 drops."""
    mean, scale = (0.0, 1.0) if classes else (float(y.mean()), float(y.std()) or 1.0)
    with seeded(seed):
        net = TableNetwork(x, hidden, classes or 1, mean, scale).double()
    noise = dist.LogNormal(math.log(scale) - 1, 2.0)
    likelihood = likelihoods.Categorical() if classes else likelihoods.Gaussian(noise)
    return BNN(net, likelihood, prior=priors.Normal(1.0) if fixed_prior else priors.Hierarchical())
