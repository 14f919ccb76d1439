import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import Linear, mlp, quick_fit, regression, run_python
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_bnn as bnn
from pyro_bnn.posterior.quantiles import normal_mixture_quantile


def test_linear_regression_has_the_exact_predictive():
    case, new = Linear.simulate(rows=6), Linear.simulate(rows=9)
    prediction, exact = (
        case.exact_posterior().predict(new.x, draws=20_000, seed=0),
        case.predictive(new.x),
    )
    function = dist.Normal(exact.mean, (exact.variance - 0.25).sqrt())
    ends = torch.tensor([[0.05], [0.95]]).double()
    y = (exact.mean + exact.stddev).float()
    for found, expected in [
        (prediction.mean, exact.mean),
        (prediction.epistemic, function.variance),
        (prediction.aleatoric, torch.full((9,), 0.25)),
        (prediction.variance, exact.variance),
        (torch.stack(prediction.interval()), exact.icdf(ends)),
        (torch.stack(prediction.function_interval()), function.icdf(ends)),
        (prediction.log_prob(y), exact.log_prob(y)),
        (prediction.cdf(y), exact.cdf(y)),
    ]:
        torch.testing.assert_close(found, expected.float(), rtol=0.03, atol=0.03)


@pytest.mark.parametrize("df", [0.5, 1.5, 2.0, 5.0])
def test_students_t_has_torchs_moments_and_takes_its_draws_together(df):
    runs = []

    def model(x, y=None):
        runs.append(None)
        scale = pyro.sample("scale", dist.LogNormal(0.0, 0.3))
        pyro.sample("y", dist.StudentT(df + 0 * scale, x, scale).to_event(1), obs=y)

    x, scales = torch.randn(4), torch.rand(200) + 0.5
    prediction = bnn.from_draws(model, {"scale": scales}, data=(x, x)).predict(x)
    runs.clear()
    each = dist.StudentT(df, x, scales[:, None])
    torch.testing.assert_close(prediction.mean, each.mean.mean(0), equal_nan=True)
    torch.testing.assert_close(prediction.aleatoric, each.variance.mean(0), equal_nan=True)
    assert len(runs) < 10


def test_the_default_interval_holds_the_noise_and_covers_fresh_points():
    x = torch.rand(6000, 1) * 4 - 2
    y = (2 * x).sin() + 0.5 * torch.randn(6000, 1)
    model = bnn.BNN(mlp(1, 20, 1), bnn.likelihoods.Gaussian())
    fit = bnn.svi(model, bnn.guides.MeanField(model), x[:2000], y[:2000], seed=0)
    prediction = fit.predict(x[2000:], seed=0)
    (low, high), (inner_low, inner_high) = prediction.interval(), prediction.function_interval()
    assert 0.85 < ((low < y[2000:]) & (y[2000:] < high)).float().mean() < 0.95
    assert (inner_high - inner_low).mean() < 0.3 * (high - low).mean()


def one_draw(likelihood, output):
    model = bnn.BNN(nn.Linear(1, 1, bias=False), likelihood)
    return bnn.from_draws(model, {"weight": [[[1.0]]]}).predict(torch.tensor([[output]]), seed=0)


def test_intervals_of_other_noise_are_its_quantiles():
    heavy = one_draw(bnn.likelihoods.StudentT(2.0, df=5), 1.0).interval(0.8)
    assert [end.item() for end in heavy] == pytest.approx(stats.t(5, 1, 2).interval(0.8), abs=0.15)
    counts = one_draw(bnn.likelihoods.Poisson(), math.log(4)).interval(0.9)
    assert tuple(end.item() for end in counts) == stats.poisson(4).interval(0.9)


def test_the_cdf_of_calibrated_counts_is_uniform():
    model = bnn.BNN(nn.Linear(1, 1, bias=False), bnn.likelihoods.Poisson())
    x = torch.randn(2000, 1)
    prediction = bnn.from_draws(model, {"weight": torch.ones(30, 1, 1)}).predict(x, seed=0)
    assert stats.kstest(prediction.cdf(torch.poisson(x.exp())).flatten(), "uniform").pvalue > 0.01


@given(st.integers(0, 999), st.integers(1, 20), st.floats(0.01, 0.99))
def test_a_mixtures_quantile_inverts_its_cdf(seed, components, level):
    torch.manual_seed(seed)
    loc, scale = 3 * torch.randn(components, 4), torch.randn(components, 4).exp()
    found = stats.norm(loc, scale).cdf(normal_mixture_quantile(loc, scale, level)).mean(0)
    assert found == pytest.approx(level, abs=1e-4)


def classifier(likelihood, outputs):
    weights, x = torch.randn(300, outputs, 2), torch.randn(8, 2)
    model = bnn.BNN(nn.Linear(2, outputs, bias=False), likelihood)
    return bnn.from_draws(model, {"weight": weights}).predict(x), x @ weights.mT


def test_class_uncertainty_matches_a_hand_calculation():
    prediction, logits = classifier(bnn.likelihoods.Categorical(), 3)
    each, labels = logits.softmax(-1), torch.randint(3, (8,))
    probs, (aleatoric, epistemic) = each.mean(0), prediction.covariances()
    total, within = (dist.Categorical(p).entropy() for p in (probs, each))
    for found, expected in [
        (prediction.probs, probs),
        (prediction.entropy, total),
        (prediction.mutual_information, total - within.mean(0)),
        (prediction.log_prob(labels), probs[range(8), labels].log()),
        (epistemic, torch.stack([row.T.cov(correction=0) for row in each.unbind(1)])),
        (aleatoric + epistemic, probs.diag_embed() - probs[:, :, None] * probs[:, None]),
        (prediction.aleatoric, aleatoric.diagonal(0, 1, 2)),
        (prediction.abstain(0.36), probs.amax(1) < 0.36),
    ]:
        torch.testing.assert_close(found, expected)
    with pytest.raises(ValueError, match="no order"):
        prediction.interval()


def test_labels_are_scored_jointly_by_row_or_alone_by_element():
    prediction, logits = classifier(bnn.likelihoods.Bernoulli(), 4)
    labels = torch.randint(2, (8, 4)).float()
    each = dist.Bernoulli(logits=logits).log_prob(labels).exp()
    torch.testing.assert_close(prediction.log_prob(labels), each.prod(-1).mean(0).log())
    torch.testing.assert_close(prediction.log_prob(labels, per_element=True), each.mean(0).log())
    torch.testing.assert_close(prediction.entropy, dist.Bernoulli(prediction.probs).entropy())
    torch.testing.assert_close(sum(prediction.covariances()).diagonal(0, 1, 2), prediction.variance)


def test_targets_left_in_the_inputs_never_come_back():
    case = Linear.simulate()
    fit = case.exact_posterior()
    clean = fit.predict(case.x, draws=50, seed=0)
    for x in ((case.x, case.y + 100), {"x": case.x, "y": case.y + 100}):
        torch.testing.assert_close(fit.predict(x, draws=50, seed=0).interval(), clean.interval())
    lifted = quick_fit(regression(nn.Linear(3, 1)), case.x, case.y)
    with pytest.raises(TypeError, match="still holds the targets"):
        lifted.predict((case.x, case.y))


def test_blocks_of_rows_and_loaders_give_the_result_of_one_pass(monkeypatch):
    x, y = torch.randn(101, 2), torch.randn(101)
    fit = quick_fit(regression(), x, y)
    loader = DataLoader(TensorDataset(x, y), 16, shuffle=True, drop_last=True)

    def results(inputs, targets):
        p = fit.predict(inputs, draws=30, seed=0)
        return p.mean, p.epistemic, p.interval(), p.function_interval(), p.log_prob(targets)

    whole, energy = results(x, y), fit.free_energy(draws=30, seed=0)
    torch.testing.assert_close(results(loader, loader), whole)
    for module in ("model.description", "posterior.evaluation"):
        monkeypatch.setattr(f"pyro_bnn.{module}.BLOCK_ELEMENTS", 200)
    torch.testing.assert_close(results(x, y), whole)
    assert fit.free_energy(draws=30, seed=0) == pytest.approx(energy, rel=1e-4)


def test_a_prediction_ignores_later_changes_to_its_inputs():
    case = Linear.simulate()
    x = case.x.clone()
    prediction = case.exact_posterior().predict(x, draws=20, seed=0)
    before = prediction.log_prob(case.y), prediction.mean.clone()
    x.zero_()
    prediction.mean.zero_()
    torch.testing.assert_close((prediction.log_prob(case.y), prediction.mean), before)


def test_site_picks_a_deterministic_site_and_is_needed_among_several():
    def model(x, y=None, z=None):
        hidden = pyro.deterministic("hidden", x * pyro.sample("w", dist.Normal(0.0, 1.0)))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(hidden, 1.0), obs=y)
            pyro.sample("z", dist.Gumbel(-hidden, 1.0), obs=z)

    x = torch.arange(4.0)
    fit = bnn.from_draws(model, {"w": [1.0, 3.0]}, data=(x, {"y": x, "z": x}))
    hidden = fit.predict(x, site="hidden")
    torch.testing.assert_close((hidden.mean, hidden.variance), (2 * x, x**2))
    each = dist.Gumbel(-x * torch.tensor([[1.0], [3.0]]), 1.0).log_prob(x)
    torch.testing.assert_close(fit.predict(x, site="z").log_prob(x), each.exp().mean(0).log())
    with pytest.raises(ValueError, match="choose the site"):
        fit.predict(x)
    with pytest.raises(ValueError, match="no density"):
        hidden.log_prob(x)


def test_a_missing_target_is_refused_and_one_row_is_scored():
    case = Linear.simulate()
    fit = bnn.from_draws(case.model, {"w": torch.ones(1, 3)})
    expected = dist.Normal(case.x[:1].sum(1), 0.5).log_prob(case.y[:1])
    torch.testing.assert_close(fit.log_prob(case.x[:1], case.y[:1]), expected)
    for each in (fit, case.exact_posterior()):
        with pytest.raises(ValueError, match="no value for the site 'y'"):
            each.log_prob(case.x)


def test_a_mask_on_a_multivariate_site_hides_whole_rows():
    def model(seen, y=None):
        loc = pyro.sample("loc", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        with pyro.plate("data", len(seen)), pyro.poutine.mask(mask=seen):
            pyro.sample("y", dist.MultivariateNormal(loc, torch.eye(2)), obs=y)

    prediction = bnn.from_draws(model, {"loc": torch.zeros(3, 2)}).predict(torch.arange(2) > 0)
    assert prediction.cdf(torch.zeros(2, 2)).isnan().tolist() == [[True, True], [False, False]]


def test_functions_are_differentiable_in_their_inputs():
    case = Linear.simulate()
    fit, x = case.exact_posterior(), case.x.clone().requires_grad_()
    fit.functions(2, seed=0)[1](x).sum().backward()
    torch.testing.assert_close(x.grad, fit.sample(2, seed=0)["w"][1].expand(60, 3))


def test_memory_does_not_grow_with_the_draws():
    code = """
import resource
from cases import bnn, mlp, quick_fit, regression, torch
x = torch.randn(16, 400)
fit = quick_fit(regression(mlp(400, 1000, 1)), x, x[:, 0], steps=1)
for draws in (50, 2000):
    prediction = fit.predict(x.requires_grad_(), draws=draws)
    assert prediction.mean.grad_fn is None and prediction.variance.grad_fn is None
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    few, many = map(int, run_python(code).split())
    assert many < 1.2 * few
