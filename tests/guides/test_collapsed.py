from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import Linear, mlp, quick_fit
from pyro.infer.autoguide import AutoNormal
from torch import nn

import pyro_bnn as bnn
from pyro_bnn.guides import Collapsed, Flow, MeanField


def normal(name, *shape, loc=0.0, scale=1.0):
    return pyro.sample(name, dist.Normal(loc, scale).expand(shape).to_event())


def marginal(features, y, noise, scale=1.0, loc=0.0):
    """The negative log density of one output, with its weights integrated out."""
    features = features.double()
    covariance = scale**2 * features @ features.T + torch.eye(len(y)) * noise**2
    return -dist.MultivariateNormal(loc * features.sum(1), covariance).log_prob(y.double()).item()


def test_a_linear_model_is_solved_with_nothing_to_learn():
    case = Linear.simulate()
    fit = bnn.svi(case.model, Collapsed(case.model), case.x, case.y, seed=0)
    assert fit.free_energy(seed=0).value == pytest.approx(case.free_energy, abs=1e-3)
    case.assert_recovered(fit.sample(10_000, seed=0)["w"], mean=0.05, covariance=0.05)


def test_bias_outputs_gain_masks_and_noise_by_row_are_integrated_exactly():
    x, y, seen = torch.randn(30, 3), torch.randn(30, 2), torch.rand(30) < 0.7
    noise = 0.5 + torch.rand(30, 2)
    y[~seen] = torch.nan

    def model(x, noise, seen, y=None):
        linear = x @ normal("w", 3, 2, loc=0.3, scale=0.5) + normal("c", 2, loc=0.3, scale=0.5)
        with pyro.plate("data", len(x)), pyro.poutine.mask(mask=seen):
            pyro.sample("y", dist.Normal(4 * linear - 1, noise).to_event(1), obs=y)

    fit = bnn.svi(model, Collapsed(model), (x, noise, seen), y, seed=0)
    features = 4 * torch.cat([x, torch.ones(30, 1)], 1)[seen]
    exact = sum(marginal(features, y[seen, i] + 1, noise[seen, i], 0.5, 0.3) for i in range(2))
    assert fit.free_energy(seed=0) == pytest.approx((exact, 0, True), abs=2e-3)


@pytest.mark.parametrize(
    "inner", [None, MeanField, AutoNormal, partial(Flow, couplings=2, width=8)], ids=str
)
def test_unknown_noise_agrees_with_quadrature_under_any_inner_guide(inner):
    x = torch.randn(80, 2)
    y = x @ torch.randn(2, 2) + 0.4 * torch.randn(80, 2)
    model = bnn.BNN(nn.Linear(2, 2), bnn.likelihoods.Gaussian(), prior=bnn.priors.Normal(1.0))
    fit = bnn.svi(model, Collapsed(model, inner=inner), x, y, steps=3000, engine="compiled", seed=0)
    grid, features = torch.linspace(-2, 0, 200).double(), torch.cat([x, torch.ones(80, 1)], 1)
    fits = torch.tensor([sum(marginal(features, each, s.exp()) for each in y.T) for s in grid])
    joint = dist.Normal(-1.0, 2.0).log_prob(grid) - fits
    exact = -(joint.logsumexp(0) + (grid[1] - grid[0]).log()).item()
    assert fit.free_energy(seed=0).value == pytest.approx(exact, abs=0.05)


def test_a_wide_tanh_network_comes_within_a_fraction_of_a_nat_of_monte_carlo():
    problem = bnn.singular.tanh(15)
    x, y = problem.data(60, seed=0)
    draws = torch.tensor([marginal(torch.tanh(x * b), y[:, 0], 1.0) for b in torch.randn(2000, 15)])
    exact = -((-draws).logsumexp(0).item() - torch.tensor(2000.0).log().item())
    fit = bnn.svi(problem.model, Collapsed(problem.model), x, y, seed=0)
    assert -0.05 < fit.free_energy(seed=0).value - exact < 0.2


def test_stock_predictive_conditions_on_the_fitted_rows():
    case, new = Linear.simulate(), Linear.simulate(rows=5)
    guide = bnn.svi(case.model, Collapsed(case.model), case.x, case.y, seed=0).guide
    predictive = pyro.infer.Predictive(case.model, guide=guide, num_samples=300, return_sites=["w"])
    for arguments in ([new.x], [new.x, -new.y]):
        case.assert_recovered(
            predictive(*arguments)["w"].reshape(300, 3), mean=0.25, covariance=0.3
        )


def observe(mean, y, noise=1.0):
    pyro.sample("y", dist.Normal(mean, noise).to_event(1), obs=y)


def reused(x, y):
    w = normal("w", 2)
    normal("other", loc=w.sum())
    observe(x @ w, y)


def sets_noise(x, y):
    mean = x @ normal("w", 2)
    observe(mean, y, mean.exp())


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (bnn.BNN(mlp(2, 3, 1), bnn.likelihoods.Bernoulli()), "needs normal noise.*Bernoulli"),
        (
            bnn.BNN(mlp(2, 1), bnn.likelihoods.Gaussian(), prior=bnn.priors.Laplace()),
            "normal prior",
        ),
        (bnn.BNN(mlp(2, 2), bnn.likelihoods.Heteroscedastic()), "one output for each"),
        (lambda x, y: observe((x @ normal("w", 2)).tanh(), y), "'w' does not act linearly"),
        (lambda x, y: observe(x @ normal("w", 2) * normal("gain"), y), "does not act linearly"),
        (lambda x, y: observe(x[:, 0] ** normal("w").exp(), y), "no latent weight multiplies"),
        (reused, "also acts on the site 'other'"),
        (sets_noise, "also sets the noise"),
    ],
)
def test_it_says_why_it_does_not_apply(model, reason):
    with pytest.raises(ValueError, match=f"Collapsed does not apply.*{reason}"):
        quick_fit(model, torch.rand(20, 2), torch.ones(20), Collapsed(model))


def test_minibatches_are_refused():
    case = Linear.simulate()
    with pytest.raises(ValueError, match="needs all rows"):
        quick_fit(case.model, case.x, case.y, Collapsed(case.model), batch_size=10)


def test_draws_are_made_once_for_all_passes_of_a_prediction(monkeypatch):
    case, calls, draw = Linear.simulate(), [], Collapsed.draw
    fit = bnn.svi(case.model, Collapsed(case.model), case.x, case.y, seed=0)
    prediction = fit.predict(case.x, draws=50, seed=0)
    mean = prediction.mean
    monkeypatch.setattr(Collapsed, "draw", lambda *args: (calls.append(1), draw(*args))[1])
    prediction.interval(0.9)
    assert not calls
    assert not fit.predict(case.x, draws=50, seed=1).mean.equal(mean)
    assert fit.predict(case.x, draws=50, seed=0).mean.equal(mean)
