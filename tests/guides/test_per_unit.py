import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import Linear, mlp, quick_fit
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import pyro_bnn as bnn
from pyro_bnn.guides import Collapsed, FullCovariance, PerUnit
from pyro_bnn.guides.layers import Layer


def test_each_output_of_a_linear_layer_gets_its_exact_posterior():
    x = torch.randn(60, 3) + 0.8 * torch.randn(60, 1) + 1
    y = x @ torch.randn(3, 2) + 0.5 * torch.randn(60, 2)
    model = bnn.BNN(nn.Linear(3, 2), bnn.likelihoods.Gaussian(0.5), prior=bnn.priors.Normal(1.0))
    fit = bnn.svi(model, PerUnit(model), x, y, particles=8, seed=0)
    assert fit.diagnostics.engine == "compiled"
    draws = fit.sample(8000, seed=0)
    cases = [Linear(torch.cat([x, torch.ones(60, 1)], 1), column) for column in y.T]
    for unit, case in enumerate(cases):
        case.assert_recovered(torch.cat([draws["weight"][:, unit], draws["bias"][:, [unit]]], 1))
    exact = sum(case.free_energy for case in cases)
    assert fit.free_energy(seed=0).value == pytest.approx(exact, abs=0.05)


def test_a_plain_models_units_are_its_columns_and_the_density_is_that_of_the_draws():
    def model(x, y=None):
        with pyro.plate("units", 4), pyro.plate("inputs", 2):
            w = pyro.sample("w", dist.Normal(0.0, 1.0))
        b = pyro.sample("b", dist.Normal(0.0, 1.0).expand([1, 4]).to_event(2))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal((x @ w + b).tanh().sum(1), 1.0), obs=y)

    x, y = torch.randn(20, 2), torch.randn(20)
    guide = PerUnit(model, init_scale=0.3)
    guide(x, y)
    with torch.no_grad():
        getattr(guide, "mixing:w").normal_(std=2)
    fit = bnn.from_guide(model, guide, data=(x, y))
    draws = fit.sample(20_000, seed=0)
    flat = torch.cat([draws["w"], draws["b"]], 1).mT.flatten(1)
    within = torch.block_diag(*[torch.ones(3, 3)] * 4).bool()
    correlation = flat.T.corrcoef().abs()
    assert correlation[~within].max() < 0.03 < correlation[within].median()
    log_q = [pyro.poutine.trace(guide).get_trace(x, y).log_prob_sum() for _ in range(300)]
    entropy = dist.MultivariateNormal(flat.mean(0), flat.T.cov()).entropy()
    assert -float(torch.stack(log_q).mean().detach()) == pytest.approx(float(entropy), abs=0.45)


def test_wide_layers_stay_mean_field_and_kernels_are_units():
    net = nn.Sequential(nn.Conv1d(2, 10, 3), nn.Tanh(), nn.Flatten(), nn.Linear(80, 1))
    model = bnn.BNN(net, bnn.likelihoods.Gaussian(0.5))
    guide = quick_fit(model, torch.randn(9, 2, 10), torch.randn(9), PerUnit(model)).guide
    assert set(guide.blocks) == {"0.weight", "0.bias"}
    assert getattr(guide, "mixing:0/weight").shape == (10, 7, 7)
    assert guide.local_sites == ("3.weight",)


@pytest.mark.parametrize(
    ("width", "noise", "inner"),
    [(20, None, FullCovariance), (80, None, PerUnit), (80, 1.0, FullCovariance)],
)
def test_collapsed_takes_it_for_larger_networks(width, noise, inner):
    model = bnn.BNN(mlp(2, width, 1), bnn.likelihoods.Gaussian(noise))
    guide = quick_fit(model, torch.randn(9, 2), torch.randn(9), Collapsed(model)).guide
    assert type(guide.inner) is inner
    assert guide.haste == inner.haste


@given(st.lists(st.integers(2, 4), min_size=1, max_size=4), st.data())
def test_parting_a_layer_undoes_joining_it(shape, data):
    axis = data.draw(st.sampled_from([None, *range(len(shape))]))
    units = 1 if axis is None else shape[axis]
    layer, values = Layer("w", axis, "b"), {"w": torch.randn(shape), "b": torch.randn(1, units)}
    matrix = layer.join(values)
    torch.testing.assert_close(matrix[:, :-1].sum(1), layer.by_unit(values["w"]))
    torch.testing.assert_close(layer.part(matrix, values), values)


def test_stock_pyro_may_vectorise_its_particles():
    def model(x, y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([3, 4]).to_event(2))
        mean = (x @ (w.squeeze(-3) if w.dim() > 2 else w)).tanh().sum(-1)
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    x, y, guide = torch.randn(9, 3), torch.randn(9), PerUnit(model)
    guide(x, y)
    assert guide.blocks
    losses = [
        pyro.infer.Trace_ELBO(200, 1, vectorize_particles=each).loss(model, guide, x, y)
        for each in (True, False)
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1.0)
