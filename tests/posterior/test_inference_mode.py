"""Serving code often runs under `torch.inference_mode`, where derivatives silently vanish."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import mlp

import pyro_bnn as bnn

X = torch.linspace(-1, 1, 18).reshape(9, 2)
COUNTS = torch.arange(9) % 2


def ratio(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    rate = (x @ w).exp() / (1 + x[:, 0].square())
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Gamma(2.0, rate), obs=y)


def network(likelihood, outputs=1):
    return lambda: bnn.BNN(mlp(2, 3, outputs), likelihood)


CASES = {
    "normal": (network(bnn.likelihoods.Gaussian()), X[:, 0]),
    "student": (network(bnn.likelihoods.StudentT()), X[:, 0]),
    "poisson": (network(bnn.likelihoods.Poisson()), COUNTS),
    "classes": (network(bnn.likelihoods.Categorical(), 2), COUNTS),
    "ratio": (lambda: ratio, X[:, 0] + 2),
}


def readings(fit, y):
    x, found = X.clone(), {}
    for method in ("sampling", "single_pass", "linearised"):
        for noise in (None, 0.1):
            prediction = fit.predict(x, method=method, x_variance=noise, draws=20, seed=0)
            found[method, noise] = prediction.mean, prediction.epistemic, prediction.log_prob(y)
    found["scale"] = fit.calibrate(x, y, method="linearised").variance_scale
    found["likelihood"] = fit.log_likelihood(draws=5, seed=0)
    found["function"] = fit.functions(1, seed=0)[0](x)
    return found


@pytest.mark.parametrize(("make", "y"), CASES.values(), ids=list(CASES))
def test_it_changes_no_result_of_a_laplace_fit(make, y):
    model = make()
    with torch.inference_mode():
        inside = readings(bnn.laplace(model, X, y, seed=0), y)
    outside = readings(bnn.laplace(model, X, y, seed=0), y)
    assert outside["linearised", None][1].max() > 0
    torch.testing.assert_close(inside, outside)


@pytest.mark.parametrize("engine", ["eager", "compiled"])
def test_it_changes_no_variational_fit(engine):
    model = CASES["normal"][0]()

    def fitted():
        guide = bnn.guides.MeanField(model)
        return bnn.svi(model, guide, X.clone(), X[:, 0], steps=20, engine=engine, seed=0).params

    with torch.inference_mode():
        inside = fitted()
    torch.testing.assert_close(inside, fitted())


@pytest.mark.filterwarnings("ignore:nuts")
def test_it_changes_neither_nuts_nor_its_free_energy():
    def sampled():
        fit = bnn.nuts(ratio, X.clone(), X[:, 0] + 2, chains=1, warmup=20, draws=20, seed=0)
        return fit.sample(20), fit.free_energy(draws=50, seed=0).value

    with torch.inference_mode():
        inside = sampled()
    torch.testing.assert_close(inside, sampled())
