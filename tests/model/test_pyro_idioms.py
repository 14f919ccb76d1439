"""Ways in which people write Pyro models, each of which can go wrong without a sign."""

import copy

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import Linear, mlp, quick_fit, regression
from pyro.infer import Predictive, TraceEnum_ELBO, config_enumerate
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroSample
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_bnn as bnn
from pyro_bnn.guides import MeanField

SHORT = {"chains": 2, "warmup": 200, "draws": 300, "seed": 0}


def test_pyro_sample_attributes_compile():
    class Regression(PyroModule):
        def __init__(self):
            super().__init__()
            self.linear = PyroModule[nn.Linear](3, 1, bias=False)
            self.linear.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 3]).to_event(2))

        def forward(self, x, y=None):
            mean = self.linear(x)[:, 0]
            with pyro.plate("data", len(x)):
                pyro.sample("y", dist.Normal(mean, 0.5), obs=y)

    case, model = Linear.simulate(orthogonal=True), Regression()
    with pyro.settings.context(module_local_params=True):
        fits = [bnn.svi(model, AutoNormal(model), case.x, case.y, seed=0)]
    for fit in [*fits, bnn.nuts(model, case.x, case.y, **SHORT)]:
        assert fit.diagnostics.engine == "compiled"
        case.assert_recovered(fit.sample(600)["linear.weight"][:, 0], mean=0.25, covariance=0.3)


@pytest.mark.parametrize("with_data", [False, True])
@pytest.mark.parametrize("groups", [[0, 1], [1, 0], [0, 0], [1, 1]])
def test_as_many_new_rows_as_groups_keep_each_groups_posterior(groups, with_data):
    def model(group, table, y=None):
        with pyro.plate("groups", len(table)):
            effect = pyro.sample("effect", dist.Normal(table, 1.0))
        with pyro.plate("data", len(group)):
            pyro.sample("y", dist.Normal(effect[group], 1.0), obs=y)

    table, effects = torch.tensor([0.0, 0.1]), torch.tensor([5.0, -7.0])
    data = ((torch.arange(9) % 2, table), torch.zeros(9)) if with_data else None
    fit = bnn.from_draws(model, {"effect": effects[None]}, data=data)
    for seed in range(10):
        assert torch.equal(
            fit.predict((torch.tensor(groups), table), seed=seed).mean, effects[groups]
        )


def test_a_support_may_depend_on_the_data():
    def model(x, y=None):
        change = pyro.sample("change", dist.Uniform(0.0, x.max()))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(change, 0.5), obs=y)

    x = torch.tensor([1.0, 6.0, 11.0]).repeat_interleave(10)
    draws = bnn.nuts(model, x, torch.full((30,), 8.0), **SHORT).sample(600)["change"]
    assert draws.mean() == pytest.approx(8, abs=0.03)


def test_each_fits_guide_keeps_its_own_values_under_stock_pyro():
    case = Linear.simulate()
    fits = [
        quick_fit(case.model, case.x, sign * case.y, AutoNormal(case.model), steps=60, lr=0.2)
        for sign in (1, -1)
    ]
    for fit in fits:
        stock = Predictive(case.model, guide=fit.guide, num_samples=100)(case.x)["w"]
        expected = fit.sample(1000)["w"].mean(0)
        torch.testing.assert_close(stock.mean(0).flatten(), expected, atol=0.1, rtol=0)


def test_a_padded_transformer_predicts_with_the_function_that_it_trained():
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 1)

        def forward(self, x, padding):
            return self.encoder(x, src_key_padding_mask=padding).mean(1)[:, 0]

    net, x = Pooled().eval(), (torch.randn(20, 5, 4), torch.arange(5) > torch.randint(4, (20, 1)))
    fit = bnn.from_draws(regression(net), {n: p[None] for n, p in net.named_parameters()})
    torch.testing.assert_close(fit.predict(x).mean, net(*x).detach())
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("family", [MeanField, AutoNormal])
def test_scaling_a_whole_model_tempers_its_posterior(family):
    case = Linear.simulate(orthogonal=True)
    model = pyro.poutine.scale(scale=0.1)(case.model)
    draws = bnn.svi(model, family(model), case.x, case.y, seed=0).sample(4000, seed=0)["w"]
    assert (draws.std(0) / case.std).tolist() == pytest.approx([10**0.5] * 3, rel=0.1)


def test_an_enumerated_site_needs_its_loss_and_gives_no_false_free_energy():
    @config_enumerate
    def model(x, y=None):
        centres = pyro.sample("centres", dist.Normal(torch.tensor([-1.0, 1.0]), 3.0).to_event(1))
        with pyro.plate("data", len(x)):
            which = pyro.sample("which", dist.Categorical(torch.ones(2)))
            pyro.sample("y", dist.Normal(centres[which], 0.5), obs=y)

    x, y = torch.zeros(40), torch.tensor([-3.0, 3.0]).repeat(20)
    guide = AutoNormal(pyro.poutine.block(model, expose=["centres"]))
    with pytest.raises(ValueError, match=r"'which'.*TraceEnum_ELBO"):
        quick_fit(model, x, y, guide)
    fit = quick_fit(model, x, y, guide, steps=200, lr=0.1, loss=TraceEnum_ELBO(max_plate_nesting=1))
    assert sorted(fit.sample(99)["centres"].mean(0)) == pytest.approx([-3, 3], abs=0.2)
    for method in (fit.free_energy, fit.log_likelihood):
        with pytest.raises(ValueError, match="no draws of 'which'"):
            method()
    assert "log_likelihood" not in fit.to_arviz(draws=5)


def test_a_transformed_observation_has_its_moments_and_no_false_spread():
    def model(x, y=None):
        normal = dist.Normal(x * pyro.sample("w", dist.Normal(0.0, 1.0)), 0.5)
        with pyro.plate("data", len(x)):
            pyro.sample(
                "y", dist.TransformedDistribution(normal, dist.transforms.ExpTransform()), obs=y
            )

    x = torch.linspace(-1, 1, 5)
    prediction, exact = (
        bnn.from_draws(model, {"w": torch.ones(9)}).predict(x),
        dist.LogNormal(x, 0.5),
    )
    found = prediction.mean, prediction.aleatoric, prediction.epistemic
    torch.testing.assert_close(found, (exact.mean, exact.variance, 0 * x), rtol=1e-3, atol=1e-6)


def test_a_conditioned_model_scores_no_other_targets():
    case = Linear.simulate()
    fit = quick_fit(pyro.condition(case.model, {"y": case.y}), case.x)
    for call in (lambda: fit.log_prob(case.x, case.y + 1), lambda: fit.predict(case.x[:1])):
        with pytest.raises(ValueError, match="fixes the value of 'y'"):
            call()


@pytest.mark.parametrize("method", [quick_fit, bnn.nuts])
def test_obs_mask_is_refused_by_name(method):
    def model(seen, y=None):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(seen)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y, obs_mask=seen)

    with pytest.raises(ValueError, match=r"'y_unobserved'.*poutine\.mask"):
        method(model, torch.arange(6) < 3, torch.zeros(6))


def test_masked_targets_may_be_nan():
    case = Linear.simulate(orthogonal=True)

    def model(x, seen, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        with pyro.plate("data", len(x)), pyro.poutine.mask(mask=seen):
            pyro.sample("y", dist.Normal(x @ w, 0.5), obs=y)

    y = torch.cat([case.y, case.y * torch.nan])
    x = case.x.repeat(2, 1), y.isfinite()
    for fit in (bnn.svi(model, MeanField(model), x, y, seed=0), bnn.nuts(model, x, y, **SHORT)):
        assert fit.diagnostics.engine == "compiled"
        case.assert_recovered(fit.sample(600, seed=0)["w"], mean=0.25, covariance=0.3)


def test_a_guide_that_leaves_a_support_is_told_so():
    def model(y):
        pyro.sample("y", dist.Normal(0.0, pyro.sample("scale", dist.LogNormal(0.0, 1.0))), obs=y)

    def guide(y):
        pyro.sample("scale", dist.Normal(pyro.param("loc", torch.tensor(1.0)), 1.0))

    with pytest.raises(bnn.FitError, match="'scale' left its support"):
        quick_fit(model, torch.tensor(1.0), guide=guide, steps=200)


def test_a_loader_without_targets_keeps_its_last_input():
    class Offset(nn.Linear):
        def forward(self, x, offset=0.0):
            return super().forward(x) + offset

    x = torch.randn(9, 2), torch.full((9, 1), 100.0)
    fit = quick_fit(regression(Offset(2, 1)), x, torch.zeros(9))
    for rows in (TensorDataset(*x), TensorDataset(*x, torch.zeros(9))):
        torch.testing.assert_close(
            fit.predict(DataLoader(rows, 4), seed=0).mean, fit.predict(x, seed=0).mean
        )


def test_frames_may_mix_types_but_not_reorder_their_columns():
    frame = pd.DataFrame({"count": pd.array(range(9), "Int64"), "flag": np.arange(9) > 3})
    fit = quick_fit(regression(), frame, frame["count"])
    expected = fit.predict(frame.to_numpy(int), seed=0).mean
    assert torch.equal(fit.predict(frame, seed=0).mean, expected)
    with pytest.raises(ValueError, match=r"'flag', 'count'.*'count', 'flag'"):
        fit.predict(frame[["flag", "count"]])


def test_a_closed_over_batch_norm_keeps_its_statistics():
    net = nn.Sequential(mlp(2, 4), nn.BatchNorm1d(4))
    before = copy.deepcopy(net.state_dict())

    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(torch.zeros(4), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(pyro.module("net", net)(x) @ w, 1.0).to_event(1), obs=y)

    x = torch.randn(20, 2) + 3
    quick_fit(model, x, x[:, 0], engine="auto").predict(x, draws=3)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_later_changes_to_a_likelihood_or_a_wrapped_module_reach_no_posterior():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("noise", torch.tensor(0.5))

        def forward(self, x, y=None):
            Linear(x, y, self.noise).model(x, y)

    case, module, likelihood = Linear.simulate(), Model(), bnn.likelihoods.Gaussian(0.5)
    models = pyro.poutine.scale(module, 1.0), bnn.BNN(nn.Linear(3, 1), likelihood)
    fits = [quick_fit(model, case.x, case.y) for model in models]
    module.noise.fill_(5.0)
    likelihood.scale = 5.0
    assert [fit.predict(case.x, draws=2).aleatoric.max().item() for fit in fits] == [0.25, 0.25]


def test_a_model_without_inputs_or_plate_predicts_one_value():
    def model(y=None):
        pyro.sample("y", dist.Normal(pyro.sample("mean", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    fit = bnn.from_draws(model, {"mean": [1.0, 3.0]}, data=(None, torch.zeros(5)))
    assert fit.predict(None).variance.item() == 2
