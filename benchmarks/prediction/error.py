"""The single pass's variance of the logits over that of 1,000 draws, on Fashion-MNIST.

    python -m benchmarks.prediction.error

Each weight's standard deviation is a share of its tensor's root mean square. A cell holds the
median ratio over 100 test rows and 10 logits, and the 10% and 90% quantiles.
"""

from unittest.mock import patch

import torch
from torch import nn

import pyro_bnn as bnn
from pyro_bnn.posterior.single_pass.context import Context

from .. import fashion
from . import networks
from .report import header, row

SPREADS = (0.03, 0.3, 1.0)


class Attending(nn.Module):
    """Two transformer blocks over the image's 16 patches, and their mean."""

    def __init__(self):
        super().__init__()
        self.patches, self.places = nn.Conv2d(1, 64, 7, 7), nn.Parameter(torch.randn(16, 64) / 10)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        blocks = (nn.TransformerEncoderLayer(64, 4, 128, **options) for _ in range(2))
        self.blocks, self.head = nn.Sequential(*blocks), nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.blocks(self.patches(x).flatten(2).mT + self.places).mean(1))


def pooled_cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()),
        *(
            nn.Conv2d(32, 64, 3),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(64, 10),
        ),
    )


def architectures():
    for activation, depths in ((nn.ReLU, (1, 2, 3, 5)), (nn.Tanh, (1, 3))):
        for depth in depths:
            net = networks.mlp(784, *[100] * depth, 10, activation=activation)
            yield f"{activation.__name__} MLP, {depth} hidden", nn.Sequential(nn.Flatten(), net)
    yield "CNN, max pooling", networks.cnn()
    yield "CNN, global average", pooled_cnn()
    yield "transformer, 2 blocks", Attending()


def cell(net, x, spread, truth, covariance):
    found = posterior(net, spread).predict(x, method="single_pass", covariance=covariance)
    low, middle, high = (found.epistemic / truth).quantile(torch.tensor([0.1, 0.5, 0.9]))
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def posterior(net, spread):
    model = bnn.BNN(net, bnn.likelihoods.Gaussian(1.0))
    return bnn.from_moments(model, net, networks.relative_variances(net, spread))


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    train, x = fashion.load("train"), fashion.load("t10k")[0][:100]
    header("network", "carried", *(f"spread {spread}" for spread in SPREADS))
    for name, net in architectures():
        net = networks.trained(name, net, *train, steps=1000, batch_size=64, lr=3e-3)
        truths = networks.kept(
            f"{name}, draws",
            lambda net=net: [
                posterior(net, s).predict(x, draws=1000, seed=0).epistemic for s in SPREADS
            ],
        )
        cases = [(net, x, *case) for case in zip(SPREADS, truths, strict=True)]
        for covariance in ("diagonal", "full"):
            row(name, covariance, *(cell(*case, covariance) for case in cases))
        if "MLP" not in name:
            with patch.object(Context, "level", lambda self, value, axis: value):
                row(name, "diagonal, no probes", *(cell(*case, "diagonal") for case in cases))


if __name__ == "__main__":
    main()
