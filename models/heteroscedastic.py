"""A lifted network that predicts its own noise: `pyro-bnn compare models/heteroscedastic.py`."""

import pyro.distributions as dist
import torch
from torch import nn

import pyro_bnn as bnn

net = nn.Sequential(nn.Linear(1, 10), nn.Tanh(), nn.Linear(10, 2))
model = bnn.BNN(net, bnn.likelihoods.Heteroscedastic(), prior=bnn.priors.Normal(1.0))


def truth(x):
    return dist.Normal(torch.sin(2 * x), 0.1 + 0.5 * torch.sigmoid(2 * x)).to_event(1)


def simulate(n):
    x = torch.rand(n, 1) * 4 - 2
    return x, truth(x).sample()


problem = bnn.singular.Problem(model, simulate, true_log_prob=lambda x, y: truth(x).log_prob(y))
