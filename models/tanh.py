"""Regression with one layer of tanh units: `pyro-bnn compare models/tanh.py`.

The model has more units than the truth needs, so its posterior is singular.
"""

import pyro
import pyro.distributions as dist
import torch

from pyro_bnn.singular import Problem

HIDDEN, NOISE = 5, 0.3


def model(x, y=None):
    b = pyro.sample("b", dist.Normal(0.0, 1.0).expand([1, HIDDEN]).to_event(2))
    a = pyro.sample("a", dist.Normal(0.0, 1.0).expand([HIDDEN, 1]).to_event(2))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(torch.tanh(x @ b) @ a, NOISE).to_event(1), obs=y)


def truth(x):
    return dist.Normal(torch.tanh(1.5 * x), NOISE).to_event(1)


def simulate(n):
    x = torch.rand(n, 1) * 4 - 2
    return x, truth(x).sample()


problem = Problem(model, simulate, true_log_prob=lambda x, y: truth(x).log_prob(y))
