"""Whole models and the whole `Prediction`, against closed forms and sampling."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import Linear, mlp, quick_fit, regression
from gaussians import around, gaussian_outputs, trained_mlp
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pyro_bnn as bnn
from pyro_bnn.posterior.gaussian import probit
from pyro_bnn.posterior.single_pass.moments import Moments

SINGLE = {"method": "single_pass"}
BOTH = pytest.mark.parametrize("method", ["single_pass", "linearised"])


def ratio(posterior, x, draws=4000, **options):
    found = posterior.predict(x, **SINGLE, **options).epistemic
    return found / posterior.predict(x, draws=draws, seed=0).epistemic


@BOTH
def test_a_linear_model_is_exact_and_the_same_twice(method):
    case = Linear.simulate()
    fit = bnn.from_moments(case.model, {"w": case.mean.float()}, covariance=case.covariance)
    x, y = torch.randn(7, 3), torch.randn(7)
    truth = case.predictive(x)
    prediction, again = (fit.predict(x, method=method) for _ in range(2))
    for found, expected in [
        (prediction.mean, truth.mean),
        (prediction.variance, truth.variance),
        (prediction.aleatoric, torch.full((7,), 0.25)),
        (prediction.log_prob(y), truth.log_prob(y)),
        (prediction.cdf(y), truth.cdf(y)),
        (prediction.interval(0.8)[1], truth.icdf(torch.tensor(0.9))),
        (
            prediction.function_interval(0.8)[0],
            truth.mean - 1.2815516 * (truth.variance - 0.25).sqrt(),
        ),
    ]:
        assert_close(found, expected.float(), rtol=1e-5, atol=1e-5)
    assert torch.equal(prediction.mean, again.mean)
    assert torch.equal(prediction.variance, again.variance)
    assert prediction.method == method


@BOTH
def test_a_row_of_several_outputs_is_scored_jointly(method):
    net, x, y = nn.Linear(2, 3), torch.randn(5, 2), torch.randn(5, 3)
    factor = torch.randn(9, 9) / 3
    fit = bnn.from_moments(regression(net), net, covariance=factor @ factor.T)
    design = torch.stack(
        [torch.cat([torch.kron(torch.eye(3), a[None]), torch.eye(3)], 1) for a in x]
    )
    covariance = design @ factor @ factor.T @ design.mT + 0.25 * torch.eye(3)
    truth = dist.MultivariateNormal(net(x).detach(), covariance)
    prediction = fit.predict(x, method=method)
    assert_close(prediction.log_prob(y), truth.log_prob(y))
    alone = dist.Normal(truth.mean, truth.stddev).log_prob(y)
    assert_close(prediction.log_prob(y, per_element=True), alone)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
@pytest.mark.parametrize(("depth", "covariance"), [(1, "diagonal"), (3, "full")])
def test_trained_networks_are_within_a_tenth_of_sampling(activation, depth, covariance):
    net, x = trained_mlp(depth, activation)
    found = ratio(around(net, 0.03), x[:20], draws=6000, covariance=covariance)
    assert (found - 1).abs().max() < 0.1


class Sequence(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.head = body, nn.Linear(16, 2)

    def forward(self, x):
        hidden = self.body(x)
        return self.head(hidden[0][:, -1] if isinstance(hidden, tuple) else hidden.mean(1))


def convolutions(*end):
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(True), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 2), nn.ReLU(), *end),
    )


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (
            lambda: convolutions(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2)),
            (1, 12, 12),
        ),
        (lambda: convolutions(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(128, 32)), (1, 12, 12)),
        (lambda: Sequence(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)), (8, 16)),
        *[
            (lambda kind=kind, o=o: Sequence(kind(3, 16, batch_first=True, **o)), (3, 3))
            for kind, o in [
                (nn.LSTM, {}),
                (nn.GRU, {}),
                (nn.RNN, {}),
                (nn.RNN, {"nonlinearity": "relu"}),
            ]
        ],
    ],
)
def test_shared_weights_are_not_averaged_away(make, shape):
    net, x = make().eval(), torch.randn(3, *shape) + 1
    assert 0.6 < ratio(around(net, 0.02), x, draws=300).median() < 1.6
    assert_close(around(net, 0.0).predict(x, **SINGLE).mean, net(x).detach())


@pytest.mark.parametrize("guide", [bnn.guides.MeanField, bnn.guides.Tilted, AutoNormal])
def test_mean_field_guides_with_a_latent_noise_scale(guide):
    model = bnn.BNN(mlp(2, 8, 1), bnn.likelihoods.Gaussian())
    x, y = torch.randn(30, 2), torch.randn(30, 1)
    fit = quick_fit(model, x, y, guide(model))
    assert fit.predict(x, draws=2).method == "sampling"
    single, drawn = fit.predict(x, **SINGLE), fit.predict(x, draws=8000, seed=0)
    assert_close(single.epistemic, drawn.epistemic, rtol=0.08, atol=0)
    assert_close(single.aleatoric, drawn.aleatoric, rtol=0.02, atol=0)
    assert_close(single.log_prob(y), drawn.log_prob(y), rtol=0.1, atol=0.03)
    assert_close(single.interval(), drawn.interval(), rtol=0, atol=0.03)


@pytest.mark.parametrize(
    ("likelihood", "outputs", "y"),
    [
        (bnn.likelihoods.Heteroscedastic(), 2, torch.linspace(-1, 1, 6)),
        (bnn.likelihoods.StudentT(0.5), 1, torch.linspace(-1, 1, 6)),
        (bnn.likelihoods.Poisson(), 1, torch.arange(6) % 3),
        (bnn.likelihoods.Bernoulli(), 2, torch.eye(6, 2)),
        (bnn.likelihoods.Categorical(), 4, torch.arange(6) % 4),
        (bnn.likelihoods.Categorical(), 20, torch.arange(6)),
    ],
)
@BOTH
def test_each_likelihood_matches_sampling(likelihood, outputs, y, method):
    net, x = nn.Linear(3, outputs), torch.randn(6, 3) / 2
    fit = around(net, 0.7, likelihood)
    ours, drawn = fit.predict(x, method=method), fit.predict(x, draws=5000, seed=0)
    assert_close(ours.mean, drawn.mean, rtol=0.04, atol=0.015)
    assert_close(ours.epistemic, drawn.epistemic, rtol=0.2, atol=0)
    assert_close(ours.aleatoric, drawn.aleatoric, rtol=0.05, atol=0)
    assert_close(ours.log_prob(y), drawn.log_prob(y), rtol=0.02, atol=0.05)
    assert_close(ours.function_interval(), drawn.function_interval(), rtol=0.05, atol=0.04)
    if not ours.is_classes:
        assert_close(
            ours.interval(0.5), drawn.interval(0.5), rtol=0, atol=0.06 + (y.dtype != x.dtype)
        )
        return
    assert_close(ours.mutual_information, drawn.mutual_information, rtol=0.15, atol=0)
    aleatoric, epistemic = ours.covariances()
    assert_close(epistemic, drawn.covariances()[1], rtol=0.2, atol=2e-3)
    assert_close(epistemic.diagonal(0, 1, 2), ours.epistemic)
    assert_close((aleatoric + epistemic).diagonal(0, 1, 2), ours.probs * (1 - ours.probs))
    assert ours.abstain(1.0).all()


@pytest.mark.parametrize(
    "observed",
    [
        lambda f: dist.Categorical(f.softmax(-1)),
        lambda f: dist.OneHotCategorical(logits=f.log_softmax(-1)),
        lambda f: dist.Categorical(f.softmax(-1) * 0.9 + 0.1 / 3),
        lambda f: dist.Categorical(logits=f.masked_fill(torch.arange(3) > 1, -torch.inf)),
        lambda f: dist.Bernoulli(f[:, 0].sigmoid()),
        lambda f: dist.Poisson(3 * f.exp()[:, 0]),
        lambda f: dist.Gamma(2.0, nn.functional.softplus(f[:, 0] + 1)),
        lambda f: dist.LogNormal(f[:, 0], 0.3),
    ],
)
def test_hand_written_likelihoods(observed):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2, 3]).to_event(2))
        with pyro.plate("data", len(x)):
            pyro.sample("y", observed(x @ w), obs=y)

    fit, x = bnn.from_moments(model, {"w": torch.randn(2, 3)}, {"w": 0.1}), torch.randn(4, 2) / 2
    ours, drawn = fit.predict(x, **SINGLE), fit.predict(x, draws=5000, seed=0)
    assert_close(ours.mean, drawn.mean, rtol=0.02, atol=0.01)
    assert_close(ours.epistemic, drawn.epistemic, rtol=0.2, atol=0)


@given(classes=st.sampled_from([2, 5, 40, 300]), shift=st.floats(-50, 50), full=st.booleans())
def test_the_probit_rule_ignores_a_shift_of_all_logits(classes, shift, full):
    mean, variance = torch.randn(3, classes).double(), torch.rand(3, classes).double() * 4
    covariance = variance.diag_embed() if full else None

    def probs(mean, variance, covariance):
        return probit.logits(Moments(mean, variance, -1, covariance), False).softmax(-1)

    assert_close(probs(mean + shift, variance, covariance), probs(mean, variance, None))
    assert_close(probs(mean, 0 * variance, None), mean.softmax(-1))
    if full:  # A shift that is itself uncertain.
        assert_close(probs(mean, variance + 9, covariance + 9), probs(mean, variance, None))


@pytest.mark.parametrize("classes", [2, 10, 300])
def test_the_probit_rule_is_close_to_sampling(classes):
    mean, variance = 2 * torch.randn(5, classes), torch.rand(5, classes)
    truth = (mean + variance.sqrt() * torch.randn(4000, 5, classes)).softmax(-1).mean(0)
    found = probit.logits(Moments(mean, variance), False).softmax(-1)
    assert (found - truth).abs().max() < 0.4 * (mean.softmax(-1) - truth).abs().max() + 0.01


@BOTH
def test_a_row_is_predicted_alike_alone_in_blocks_and_from_a_loader(method, monkeypatch):
    net, x, y = mlp(3, 8, 4), torch.randn(40, 3), torch.randint(4, (40,))
    fit = around(net, 0.5, bnn.likelihoods.Categorical())
    whole, alone = (fit.predict(rows, method=method, draws=64) for rows in (x, x[5:6].numpy()))
    assert_close(alone.epistemic, whole.epistemic[5:6])
    loader = DataLoader(TensorDataset(x, y), 16, shuffle=True)
    assert_close(fit.predict(loader, method=method).log_prob(loader), whole.log_prob(y))
    assert_close(whole.log_prob(y), whole.probs[range(40), y].log())
    for module in (
        "model.description",
        "posterior.gaussian.predictor",
        "posterior.gaussian.prediction",
    ):
        monkeypatch.setattr(f"pyro_bnn.{module}.BLOCK_ELEMENTS", 100)
    blocks = around(net, 0.5, bnn.likelihoods.Categorical()).predict(x, method=method, draws=64)
    assert_close(blocks.probs, whole.probs)
    assert_close(blocks.mutual_information, whole.mutual_information)


def test_later_calls_follow_their_own_inputs_and_change_none():
    net = nn.Sequential(nn.ReLU(True), nn.Linear(3, 8), nn.ReLU(True), nn.Linear(8, 1))
    fit, inputs = around(net, 0.3), torch.randn(8, 5, 3)
    before = inputs.clone()
    with ThreadPoolExecutor(2) as pool, torch.inference_mode():
        predictions = list(pool.map(lambda x: fit.predict(x, **SINGLE), inputs))
    assert torch.equal(inputs, before)
    inputs.zero_()
    expected = around(net, 0.3).predict(before.flatten(0, 1), **SINGLE)
    assert_close(torch.cat([each.variance for each in predictions]), expected.variance)
    assert_close(predictions[-1].log_prob(torch.ones(5)), expected.log_prob(torch.ones(40))[-5:])
    assert_close(copy.deepcopy(fit).predict(before[0], **SINGLE).mean, predictions[0].mean)
    assert_close(
        pickle.loads(pickle.dumps(fit)).predict(before[0], **SINGLE).mean, predictions[0].mean
    )


@BOTH
@pytest.mark.parametrize("read", [bool, lambda t: t.tolist(), lambda t: t.numpy(force=True)])
def test_a_branch_on_the_data_is_followed(method, read):
    def model(x, flag, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(w * x * (3 if read(flag) else 1), 1.0), obs=y)

    fit, x = bnn.from_moments(model, {"w": 2.0}, {"w": 0.5}), torch.randn(4)
    for flag, factor in [(True, 3), (False, 1), (True, 3)]:
        prediction = fit.predict((x, torch.tensor(flag)), method=method)
        assert_close(prediction.mean, 2 * factor * x)
        assert_close(prediction.epistemic, 0.5 * (factor * x) ** 2)


@BOTH
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_dense_labels_with_some_ignored(method, dtype):
    net = nn.Conv1d(2, 3, 1).to(dtype)
    fit = around(net, 0.5, bnn.likelihoods.Categorical(dim=1, ignore_index=-1))
    x, y = torch.randn(4, 2, 5), torch.randint(-1, 3, (4, 5))
    prediction = fit.predict(x, method=method)
    assert prediction.probs.dtype == prediction.mutual_information.dtype == dtype
    expected = prediction.probs.gather(-1, y.relu()[..., None])[..., 0].log() * (y >= 0)
    assert_close(prediction.log_prob(y, per_element=True), expected)
    assert_close(prediction.probs, fit.predict(x, draws=3000, seed=0).probs, rtol=0, atol=0.02)
    with pytest.raises(ValueError, match="cannot produce"):
        prediction.log_prob(y + 5)


@BOTH
def test_sites_of_a_model_with_several_and_a_learned_parameter(method):
    def model(x, first=None, second=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        line = pyro.deterministic(
            "line", w * x + pyro.param("shift", torch.tensor(0.0)), event_dim=0
        )
        with pyro.plate("data", len(x)):
            pyro.sample("first", dist.Normal(line, 1.0), obs=first)
            pyro.sample("second", dist.Normal(2 * line, 1.0), obs=second)

    x = torch.randn(6)
    fit = quick_fit(model, x, {"first": x + 3, "second": x + 6})
    mean, scale = (
        fit.guide.loc("w").detach() * x + fit.params["shift"],
        fit.guide.scale("w").detach(),
    )
    line = fit.predict(x, method=method, site="line")
    assert_close((line.mean, line.variance), (mean, (scale * x) ** 2))
    truth = dist.Normal(2 * mean, (1 + (2 * scale * x) ** 2).sqrt())
    assert_close(fit.predict(x, method=method, site="second").log_prob(x), truth.log_prob(x))


@pytest.mark.parametrize("method", ["single_pass", "linearised", "sampling"])
def test_inputs_may_carry_a_variance(method):
    net, x, noise = nn.Linear(3, 2), torch.randn(5, 3), torch.rand(5, 3)
    fit = bnn.from_moments(regression(net), net, {"weight": 0.2})
    second = x**2 + noise * (method != "linearised")
    expected = noise @ net.weight.detach().T ** 2 + 0.2 * second.sum(1, keepdim=True)
    prediction = fit.predict(x, method=method, x_variance=noise.numpy(), draws=8000, seed=0)
    assert_close(
        prediction.epistemic, expected, rtol=0.08 if method == "sampling" else 1e-5, atol=0
    )
    if method != "sampling":
        truth = dist.Normal(net(x).detach(), (expected + 0.25).sqrt())
        assert_close(prediction.log_prob(x[:, :2], per_element=True), truth.log_prob(x[:, :2]))


def test_an_ensemble_passes_input_variances_to_its_members():
    net, x = nn.Linear(1, 1, bias=False), torch.zeros(3, 1)
    fit = bnn.ensemble(
        [bnn.from_moments(regression(net), {"weight": [[w]]}, {"weight": 0}) for w in (1, 3)]
    )
    found = fit.predict(x, x_variance=1.0, draws=4000, seed=0).epistemic
    assert_close(found, torch.full((3, 1), 5.0), rtol=0.1, atol=0)


def test_input_variances_by_name_follow_their_rows_into_blocks(monkeypatch):
    monkeypatch.setattr("pyro_bnn.model.description.BLOCK_ELEMENTS", 4)

    def model(a, b, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(a)):
            pyro.sample("y", dist.Normal(w + a + 2 * b, 1.0), obs=y)

    fit, noise = bnn.from_moments(model, {"w": 0.0}, {"w": 1.0}), torch.rand(9)
    x = {"a": torch.randn(9), "b": torch.randn(9)}
    for inputs, variance in [(x, {"b": noise}), (tuple(x.values()), (None, noise))]:
        for method in ("single_pass", "linearised"):
            assert_close(
                fit.predict(inputs, method=method, x_variance=variance).epistemic, 1 + 4 * noise
            )
    for variance, message in [
        (0.1, "tuple or dict like x"),
        ({"c": 0.1}, "no floating-point input 'c'"),
        ({"a": -1.0}, "not negative"),
        ({"a": np.ones(4)}, r"shape \(4,\).*shape \(9,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.predict(x, x_variance=variance)


def test_the_exact_linearised_predictive_is_the_jacobians():
    net, x = convolutions(nn.Flatten(), nn.Linear(32, 3)).eval().double(), torch.randn(4, 1, 6, 6)
    fit = around(net, 0.5)
    expected = gaussian_outputs(net, x.double(), fit.covariance())[1].diagonal(0, 1, 2)
    assert_close(fit.predict(x, method="linearised").epistemic, expected)


def test_with_many_outputs_the_linearised_network_is_drawn():
    net, x = mlp(2, 4, 150), torch.randn(3, 2)
    fit = around(net, 1.0)
    expected = gaussian_outputs(net, x, fit.covariance())[1].diagonal(0, 1, 2)
    prediction = fit.predict(x, method="linearised", draws=3000)
    assert prediction.method == "linearised"
    assert_close(prediction.epistemic, expected, rtol=0.12, atol=0)


def test_half_precision_keeps_small_variances():
    net, x = mlp(3, 16, 4, activation=nn.GELU), torch.randn(5, 3)
    fits = [
        around(net.to(dtype), 0.003, bnn.likelihoods.Categorical())
        for dtype in (torch.float32, torch.bfloat16)
    ]
    wide, narrow = (fit.as_module(x)(x.to(fit.loc["0.bias"]))["logit_variance"] for fit in fits)
    assert_close(narrow.float(), wide, rtol=0.05, atol=0)
    assert fits[1].predict(x, **SINGLE).epistemic.dtype == torch.bfloat16


def test_refusals():
    model, x, y = regression(), torch.randn(9, 2), torch.randn(9)
    for other in (bnn.prior(model, x), quick_fit(model, x, y, AutoMultivariateNormal(model))):
        with pytest.raises(ValueError, match="needs Gaussian weights"):
            other.predict(x, **SINGLE)
    fit = quick_fit(model, x, y)
    for options, message in [
        ({"method": "single"}, "'single_pass'"),
        ({"covariance": "full"}, "option of method='single_pass'"),
        (SINGLE | {"covariance": "dense"}, "'diagonal' or 'full'"),
        (SINGLE | {"draws": 0}, "draws"),
        (SINGLE | {"site": "0.bias"}, "latent"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.predict(x, **options)

    with pytest.raises(ValueError, match=r"shape \(1, 20000\) is too large"):
        around(nn.Linear(2, 20_000), 0.1).predict(x[:1], covariance="full", **SINGLE)

    def per_row(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample(
                "y", dist.Normal(w * x + pyro.sample("own", dist.Normal(0.0, 1.0)), 1.0), obs=y
            )

    with pytest.raises(ValueError, match="depends on the site 'own'"):
        quick_fit(per_row, y, y).predict(y, **SINGLE)
