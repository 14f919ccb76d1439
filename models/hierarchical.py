"""Regression with an effect for each group: `pyro-bnn compare models/hierarchical.py`.

Each row has a feature and a group index. A table, with a row for each group, predicts the effects.
"""

import pyro
import pyro.distributions as dist
import torch

from pyro_bnn.singular import Problem

GROUPS = 8
TABLE = torch.stack([torch.linspace(-1, 1, GROUPS), torch.arange(GROUPS) % 2.0], 1)
TRUE_EFFECTS = TABLE @ torch.tensor([1.0, -0.5]) + 0.5 * torch.arange(GROUPS).sin()


def model(x, group, table, y=None):
    beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    spread = pyro.sample("spread", dist.LogNormal(-1.0, 1.0))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
    with pyro.plate("groups", len(table)):
        effect = pyro.sample("effect", dist.Normal(table @ beta, spread))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(effect[group] + slope * x, noise), obs=y)


def truth(x, group, table):
    return dist.Normal(TRUE_EFFECTS[group] + 0.7 * x, 1.0)


def simulate(n):
    inputs = torch.randn(n), torch.randint(GROUPS, (n,)), TABLE
    return inputs, truth(*inputs).sample()


problem = Problem(model, simulate, true_log_prob=lambda inputs, y: truth(*inputs).log_prob(y))
