from types import SimpleNamespace

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_bnn as bnn
from pyro_bnn.model.dataset import load_dataset
from pyro_bnn.model.parameters import Parameters
from pyro_bnn.posterior.diagnostics import Diagnostics
from pyro_bnn.posterior.empirical import DrawsPosterior

NOISE = 0.5


def linear_model(x, y=None):
    w = pyro.sample("w", dist.Normal(x.new_zeros(x.shape[1]), 1.0).to_event(1))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(x @ w, NOISE), obs=y)


class Linear:
    """Conjugate linear regression, with every answer in closed form."""

    model = staticmethod(linear_model)

    def __init__(self, columns=2, rows=40, test_rows=200, seed=0):
        self.generator = torch.Generator().manual_seed(seed)
        self.true_w = self.normal(columns)
        x = self.normal(rows + test_rows, columns)
        y = x @ self.true_w + NOISE * self.normal(len(x))
        self.data, self.test = (x[:rows], y[:rows]), (x[rows:], y[rows:])
        self.mean, self.covariance = self.posterior(*self.data)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    @staticmethod
    def posterior(x, y):
        covariance = torch.linalg.inv(x.T @ x / NOISE**2 + torch.eye(x.shape[1]))
        return covariance @ x.T @ y / NOISE**2, covariance

    def predictive(self, x, given=None):
        mean, covariance = self.posterior(*(given or self.data))
        return dist.Normal(x @ mean, ((x @ covariance * x).sum(1) + NOISE**2).sqrt())

    def true_log_prob(self, x, y):
        return dist.Normal(x @ self.true_w, NOISE).log_prob(y)

    @property
    def free_energy(self):
        x, y = self.data
        marginal = dist.MultivariateNormal(0 * y, x @ x.T + NOISE**2 * torch.eye(len(x)))
        return -float(marginal.log_prob(y))

    @property
    def loo(self):
        x, y = self.data
        others = ~torch.eye(len(x), dtype=torch.bool)
        return torch.cat(
            [
                self.predictive(x[i : i + 1], (x[kept], y[kept])).log_prob(y[i])
                for i, kept in enumerate(others)
            ]
        )

    def draws(self, count=2000):
        root = torch.linalg.cholesky(self.covariance)
        return {"w": self.mean + self.normal(count, len(root)) @ root.T}

    def exact(self, count=2000):
        return bnn.from_draws(self.model, self.draws(count), data=self.data)

    def guide(self, shift=0.0, widen=1.0, **options):
        """The posterior, moved by `shift` standard deviations and widened; a point for 0."""
        root = torch.linalg.cholesky(self.covariance)
        mean = self.mean + shift * root.sum(1)

        def guide(x=None, y=None):
            if widen:
                pyro.sample("w", dist.MultivariateNormal(mean, scale_tril=root * widen))
            else:
                pyro.sample("w", dist.Delta(mean, event_dim=1))

        return bnn.from_guide(self.model, guide, **{"data": self.data} | options)

    def nuts(self, converged=True, chains=2, draws=None):
        """Exact draws that carry the diagnostics of a run of NUTS."""
        problems = () if converged else ("R-hat of the predictions is 1.90",)
        facts = Diagnostics(
            method="nuts", engine="compiled", seconds=1.5, converged=converged, problems=problems
        )
        dataset, parameters = load_dataset(self.model, *self.data, Parameters(), 0)
        draws = draws or self.draws()
        return DrawsPosterior(self.model, draws, parameters, dataset, facts, chains=chains)


@pytest.fixture
def make_linear():
    return Linear


@pytest.fixture
def linear():
    return Linear()


@pytest.fixture
def labels():
    """A posterior that is sure of the probabilities that its input gives."""

    def fit(likelihood, x, y):
        def model(x, y=None):
            pyro.sample("unused", dist.Normal(0.0, 1.0))
            with pyro.plate("data", len(x)):
                pyro.sample("y", likelihood(x), obs=y)

        return bnn.from_draws(model, {"unused": torch.linspace(-1, 1, 20)}, data=(x, y))

    return fit


@pytest.fixture
def two_sites():
    """Tuple inputs, a table without rows, a latent scale, and both numbers and labels observed."""

    def model(x, group, table, height=None, sick=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("h", dist.Normal(w[0] * x + table[group], scale), obs=height)
            pyro.sample("s", dist.Bernoulli(logits=w[1] * x), obs=sick)

    generator = torch.Generator().manual_seed(0)
    table = torch.tensor([0.0, 1.0, 2.0])

    def rows(count):
        x, noise, other = torch.randn(3, count, generator=generator)
        group = torch.arange(count) % 3
        y = {"height": x + table[group] + noise, "sick": (x + other > 0).float()}
        return (x, group, table), y

    noise = 0.1 * torch.randn(200, 3, generator=generator)
    draws = {"w": 1 + noise[:, :2], "scale": noise[:, 2].exp()}
    data = rows(30)
    posterior = bnn.from_draws(model, draws, data=data, chains=2)
    return SimpleNamespace(model=model, draws=draws, data=data, test=rows(50), posterior=posterior)
