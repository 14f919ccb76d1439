import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import Linear, quick_fit
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import pyro_bnn as bnn
from pyro_bnn.guides import Flow
from pyro_bnn.guides.couplings import Coupling


@given(st.integers(2, 7), st.booleans(), st.integers(0, 99))
def test_a_couplings_log_determinant_is_its_jacobians(size, spline, seed):
    torch.manual_seed(seed)
    layer = Coupling(torch.randperm(size) < size // 2, 5, spline=spline, identity=False).double()
    x = 2 * torch.randn(size).double()
    jacobian = torch.autograd.functional.jacobian(lambda x: layer(x)[0], x)
    torch.testing.assert_close(layer(x)[1], jacobian.logdet())


@pytest.mark.parametrize(
    "options",
    [
        {"base": "generalized_gamma", "learn_base": True},
        {"base": "truncated_generalized_gamma"},
        {"base": "gaussian", "transform": "spline", "couplings": 2},
    ],
    ids=str,
)
def test_each_base_compiles_and_bounds_the_free_energy_closely(options):
    # One pair of layers cannot correlate two coordinates that lie in the same half.
    case = Linear.simulate(inputs=2 if options.get("couplings") == 2 else 3)
    guide = Flow(case.model, **{"couplings": 4, "width": 16} | options)
    fit = bnn.svi(case.model, guide, case.x, case.y, steps=4000, engine="compiled", seed=0)
    assert -0.03 < fit.free_energy(draws=2000, seed=0).value - case.free_energy < 0.3
    case.assert_recovered(fit.sample(4000, seed=0)["w"], covariance=0.25)


def test_without_couplings_it_is_the_generalized_gamma_mean_field_family():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("w", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    guide = Flow(model, base="generalized_gamma", couplings=0)
    fit = quick_fit(model, torch.tensor(1.0), guide=guide, steps=200, particles=1)
    base, guide = fit.guide.base_distribution(), fit.guide
    assert (base.concentration != 1).all()
    standard = (fit.sample(3000, seed=0)["w"] - guide.loc) / guide.log_scale.exp()
    assert (
        stats.kstest(base.cdf(standard * base.stddev + base.mean).detach(), "uniform").pvalue > 0.01
    )


def test_it_follows_a_curved_posterior_that_mean_field_cannot():
    def banana(y):
        a, b = pyro.sample("w", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(b - a.square(), 0.1), obs=y)

    y, grid = torch.tensor(-1.0), torch.linspace(-6, 6, 4001)
    joint = dist.Normal(0, 1).log_prob(grid) + dist.Normal(-(grid**2), 1.01**0.5).log_prob(y)
    exact = -torch.trapezoid(joint.exp(), grid).log().item()
    guides = Flow(banana, couplings=4, width=16), bnn.guides.MeanField(banana)
    flow, mean_field = (
        bnn.svi(banana, g, y, steps=5000, seed=0).free_energy(seed=0) for g in guides
    )
    assert -0.03 < flow.value - exact < 0.1
    assert mean_field.value - exact > 1


def test_the_published_configuration_has_a_frozen_base_and_no_anchor():
    case = Linear.simulate(inputs=4)
    guide = Flow.published(case.model, base="generalized_gamma", pairs=2, width=4)
    fit = quick_fit(case.model, case.x, case.y, guide, steps=300, engine="compiled")
    assert fit.guide.base_distribution().rate.tolist() == pytest.approx([60, 2, 2, 2])
    assert all(name.startswith("Flow.layers.") for name in fit.params)
    assert fit.history["loss"].iloc[-20:].mean() < fit.history["loss"].iloc[:5].mean()


@pytest.mark.parametrize("options", [{"base": "gamma"}, {"couplings": -1}, {"transform": "cubic"}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        Flow(Linear.simulate().model, **options)
