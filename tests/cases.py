"""Models with known answers, and small tools, for all tests."""

import os
import subprocess
import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from torch import nn

import pyro_bnn as bnn

ROOT = Path(__file__).parent.parent


@dataclass
class Linear:
    """Linear regression with known noise and a standard normal prior, solved in float64."""

    x: torch.Tensor
    y: torch.Tensor
    noise: float = 0.5

    @classmethod
    def simulate(cls, rows=60, inputs=3, noise=0.5, orthogonal=False):
        x = torch.randn(rows, inputs)
        x = torch.linalg.qr(x)[0] * rows**0.5 if orthogonal else x + 0.8 * torch.randn(rows, 1)
        return cls(x, x @ torch.linspace(-1, 1.5, inputs) + noise * torch.randn(rows), noise)

    def model(self, x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(x @ w, self.noise), obs=y)

    @property
    def covariance(self):
        x = self.x.double()
        return torch.linalg.inv(x.T @ x / self.noise**2 + torch.eye(x.shape[1]))

    @property
    def mean(self):
        return self.covariance @ self.x.double().T @ self.y.double() / self.noise**2

    @property
    def std(self):
        return self.covariance.diag().sqrt()

    @property
    def free_energy(self):
        x = self.x.double()
        marginal = x @ x.T + self.noise**2 * torch.eye(len(x))
        return -dist.MultivariateNormal(x[:, 0] * 0, marginal).log_prob(self.y.double()).item()

    def predictive(self, x):
        x = x.double()
        return dist.Normal(x @ self.mean, ((x @ self.covariance * x).sum(1) + self.noise**2).sqrt())

    def exact_guide(self, x=None, y=None):
        pyro.sample("w", dist.MultivariateNormal(self.mean.float(), self.covariance.float()))

    def exact_posterior(self):
        return bnn.from_guide(self.model, self.exact_guide, data=(self.x, self.y))

    def assert_recovered(self, draws, *, mean=0.15, covariance=0.15):
        """The errors are in units of the posterior's own spread."""
        whiten = torch.linalg.inv(torch.linalg.cholesky(self.covariance))
        white = (draws.double() - self.mean) @ whiten.T
        assert white.mean(0).abs().max() < mean
        assert (white.T.cov() - torch.eye(len(whiten))).abs().max() < covariance


def mlp(*widths, activation=nn.Tanh):
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])


def regression(net=None, **options):
    return bnn.BNN(net or mlp(2, 4, 1), bnn.likelihoods.Gaussian(0.5), **options)


def quick_fit(model, x, y=None, guide=None, **options):
    """A few eager steps, for tests of anything but the fit's quality."""
    options = {"steps": 5, "seed": 0, "engine": "eager"} | options
    return bnn.svi(model, guide or bnn.guides.MeanField(model), x, y, **options)


def run_python(code):
    """What `code` prints in a new process."""
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, env=env)
    assert result.returncode == 0, result.stderr
    return result.stdout
