"""Gaussian posteriors around networks, and slow, obvious answers for them."""

from functools import cache

import torch
from cases import mlp
from sklearn.datasets import load_digits
from torch import nn

import pyro_bnn as bnn


def around(net, spread, likelihood=None, **options):
    """Each standard deviation is `spread` times its tensor's root mean square."""
    weights = {name: p.detach() for name, p in net.named_parameters() if p.requires_grad}
    variances = {name: spread**2 * p.square().mean() for name, p in weights.items()}
    model = bnn.BNN(net, likelihood or bnn.likelihoods.Gaussian(0.5))
    return bnn.from_moments(model, net, variances, **options)


def jacobian(net, x):
    """Shaped (row, output, weight), over the trainable tensors in order."""
    weights = {name: p.detach() for name, p in net.named_parameters() if p.requires_grad}
    parts = torch.func.jacrev(lambda w: torch.func.functional_call(net, w, x).flatten(1))(weights)
    return torch.cat([part.flatten(2) for part in parts.values()], 2)


def gaussian_outputs(net, x, covariance):
    """The linearised network's mean, and each row's covariance."""
    slopes = jacobian(net, x)
    return net(x).detach(), slopes @ covariance @ slopes.mT


def train(net, x, y, steps=150, loss=nn.functional.cross_entropy):
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(net(x), y).backward()
        optimizer.step()
    return net.eval()


@cache
def digits():
    data = load_digits()
    return torch.tensor(data.data, dtype=torch.float32) / 8 - 0.5, torch.tensor(data.target)


def trained_mlp(depth, activation=nn.ReLU, width=24):
    """Trained on the first 600 digits; and the other inputs."""
    x, y = digits()
    return train(mlp(64, *[width] * depth, 10, activation=activation), x[:600], y[:600]), x[600:]
