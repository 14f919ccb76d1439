"""Regression through a narrow linear layer: `pyro-bnn compare models/reduced_rank.py`.

The model allows a rank of 3 and the truth has a rank of 1, so its learning coefficient is below
half the number of weights.
"""

import pyro
import pyro.distributions as dist
import torch

from pyro_bnn.singular import Problem

INPUTS, HIDDEN, OUTPUTS, NOISE = 4, 3, 4, 0.5
TRUE_PRODUCT = torch.outer(torch.linspace(-1, 1, INPUTS), torch.linspace(0.5, 1.5, OUTPUTS))


def model(x, y=None):
    b = pyro.sample("b", dist.Normal(0.0, 1.0).expand([INPUTS, HIDDEN]).to_event(2))
    a = pyro.sample("a", dist.Normal(0.0, 1.0).expand([HIDDEN, OUTPUTS]).to_event(2))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(x @ b @ a, NOISE).to_event(1), obs=y)


def truth(x):
    return dist.Normal(x @ TRUE_PRODUCT, NOISE).to_event(1)


def simulate(n):
    x = torch.randn(n, INPUTS)
    return x, truth(x).sample()


problem = Problem(
    model, simulate, true_log_prob=lambda x, y: truth(x).log_prob(y), rlct=6.0, multiplicity=1
)
