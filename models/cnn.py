"""A CNN that tells which way a bar lies: `pyro-bnn compare models/cnn.py`.

Each image is noise, with a bright row or column somewhere in it. The best classifier is known.
"""

import pyro.distributions as dist
import torch
from torch import nn

import pyro_bnn as bnn

SIZE, BRIGHTNESS = 5, 3.0

net = nn.Sequential(
    nn.Conv2d(1, 4, 3, padding=1),
    nn.ReLU(),
    nn.MaxPool2d(SIZE),
    nn.Flatten(),
    nn.Linear(4, 2),
)
model = bnn.BNN(net, bnn.likelihoods.Categorical())


def truth(x):
    line_sums = torch.stack([x[:, 0].sum(2), x[:, 0].sum(1)], 1)
    return dist.Categorical(logits=(BRIGHTNESS * line_sums).logsumexp(2))


def simulate(n):
    y = torch.randint(2, (n,))
    rows = torch.eye(SIZE)[torch.randint(SIZE, (n,)), :, None].expand(n, SIZE, SIZE)
    bars = torch.where(y[:, None, None] == 0, rows, rows.mT)
    return (BRIGHTNESS * bars + torch.randn(n, SIZE, SIZE))[:, None], y


problem = bnn.singular.Problem(model, simulate, true_log_prob=lambda x, y: truth(x).log_prob(y))
