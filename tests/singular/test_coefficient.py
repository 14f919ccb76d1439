import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

import pyro_bnn as bnn
from pyro_bnn import singular
from pyro_bnn.singular.tempering import chain_mean


def regression(n, size):
    x = torch.randn(n, size)
    return x, x @ torch.randn(size) + torch.randn(n)


def conjugate(x, y, weights):
    """WBIC and β² Var(L) of a linear model with unit noise and priors, and weighted rows."""
    x, y, weights = x.double(), y.double(), weights.double()
    gram, beta = x.T @ (weights[:, None] * x), 1 / math.log(100)
    covariance = torch.linalg.inv(beta * gram + torch.eye(len(gram)))
    residual = y - x @ covariance @ (beta * x.T @ (weights * y))
    slope, spread = x.T @ (weights * residual), gram @ covariance
    mean = (weights @ (residual**2 + math.log(2 * math.pi)) + spread.trace()) / 2
    variance = (spread @ spread).trace() / 2 + slope @ covariance @ slope
    return float(mean), float(beta**2 * variance)


def assert_near(estimate, expected, stderr):
    assert 0 < estimate.stderr < stderr
    assert estimate.value == pytest.approx(expected, abs=4 * estimate.stderr)


def test_a_linear_bnn_matches_the_closed_form():
    x, y = regression(100, 4)
    model = bnn.BNN(
        nn.Linear(4, 1, bias=False), bnn.likelihoods.Gaussian(1.0), prior=bnn.priors.Normal(1.0)
    )
    wbic, coefficient = conjugate(x, y, torch.ones(100))
    assert_near(singular.wbic(model, x, y, seed=0), wbic, 0.3)
    assert_near(singular.learning_coefficient(model, x, y, seed=0), coefficient, 0.2)


def test_scales_and_a_site_without_rows_count_once_in_any_blocks(monkeypatch):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1e3).expand([2]).to_event(1))
        pyro.factor("prior", -w.square().sum() / 2)
        pyro.sample("total", dist.Normal(w.sum(), 1.0), obs=torch.tensor(9.0))
        mean = pyro.deterministic("mean", x @ w)
        with pyro.plate("data", len(x)), pyro.poutine.scale(scale=0.5):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    monkeypatch.setattr("pyro_bnn.model.description.BLOCK_ELEMENTS", 100)
    x, y = regression(100, 2)
    rows = torch.cat([x, torch.ones(1, 2)]), torch.cat([y, torch.tensor([9.0])])
    expected, _ = conjugate(*rows, torch.tensor([0.5] * 100 + [1.0]))
    assert_near(singular.wbic(model, x, y, seed=0), expected, 0.3)


def test_a_singular_model_has_less_than_half_its_weights():
    problem = singular.reduced_rank(3, inputs=3, rank=1, truth="random", noise=0.3)
    estimate = singular.learning_coefficient(problem.model, *problem.data(200, seed=0), seed=0)
    assert problem.rlct == 4
    assert estimate.value == pytest.approx(problem.rlct, rel=0.2)


def test_an_unconverged_run_gives_no_estimate():
    problem = singular.two_weight()
    with (
        pytest.warns(RuntimeWarning, match="NOT CONVERGED"),
        pytest.raises(RuntimeError, match="NOT CONVERGED"),
    ):
        singular.wbic(problem.model, *problem.data(50, seed=0), warmup=20, draws=10, seed=0)


def test_the_error_counts_autocorrelation():
    draws = torch.randn(4, 1000).repeat_interleave(9, 1).numpy()
    assert chain_mean(draws).stderr == pytest.approx(4000**-0.5, rel=0.15)


def with_row_latents(x, y=None):
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(x, 1.0)), 1.0), obs=y)


def without_rows(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.MultivariateNormal(w * x, torch.eye(len(x))), obs=y)


def with_param(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(w * x + pyro.param("c", torch.tensor(0.0)), 1.0), obs=y)


@pytest.mark.parametrize(
    "estimator",
    [singular.wbic, singular.learning_coefficient, singular.local_learning_coefficient],
)
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (with_row_latents, "'z' has a latent value for each row"),
        (without_rows, "at least 3 independent rows"),
        (with_param, "pyro.param 'c'"),
    ],
)
def test_models_outside_the_theory_are_refused(estimator, model, message):
    with pytest.raises(ValueError, match=message):
        estimator(model, torch.randn(10), torch.randn(10))
