"""Ensembles, against mixtures worked out by hand."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import Linear, mlp, quick_fit, regression
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer.autoguide import AutoDelta
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_bnn as bnn


def point(net, likelihood=None, **options):
    model = bnn.BNN(net, likelihood or bnn.likelihoods.Gaussian(0.5))
    draws = {name: w[None] for name, w in net.named_parameters() if w.requires_grad}
    return bnn.from_draws(model, draws, **options)


def with_own_state(width):
    """Its buffers and its frozen layer are no sites."""
    net = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.Linear(width, 1))
    net[0].requires_grad_(False)
    net(3 * torch.randn(8, 2) + torch.randn(2))
    return net.eval()


@pytest.mark.parametrize("widths", [(4, 4, 4), (3, 5, 40)], ids=["alike", "different"])
@pytest.mark.parametrize("with_data", [True, False])
def test_each_member_runs_its_own_network(widths, with_data, monkeypatch):
    monkeypatch.setattr("pyro_bnn.model.description.BLOCK_ELEMENTS", 400)
    nets, x, y = [with_own_state(w) for w in widths], torch.randn(30, 2), torch.randn(30, 1)
    mixed = bnn.ensemble(point(net, data=(x, y) if with_data else None) for net in nets)
    means = torch.stack([net(x) for net in nets]).detach()
    normals = dist.Normal(means, 0.5)
    for draws in (None, 1, 7):  # Any number is rounded up, to weigh the members equally.
        prediction = mixed.predict(x, draws=draws)
        torch.testing.assert_close(prediction.mean, means.mean(0))
    assert mixed.predict(x).draws == 3
    torch.testing.assert_close(prediction.epistemic, means.var(0, correction=0))
    expected = normals.log_prob(y).exp().mean(0).log()[:, 0]
    torch.testing.assert_close(prediction.log_prob(y), expected)
    loader = DataLoader(TensorDataset(x, y), batch_size=16, shuffle=True)
    torch.testing.assert_close(mixed.log_prob(loader), expected)
    below = normals.cdf(prediction.interval(0.8)[1]).mean(0)
    torch.testing.assert_close(below, torch.full_like(y, 0.9), atol=1e-3, rtol=0)
    torch.testing.assert_close(torch.stack([f(x) for f in mixed.functions(3)]), means)
    if with_data:
        torch.testing.assert_close(mixed.log_likelihood()[:, 0], normals.log_prob(y)[..., 0])
    else:
        with pytest.raises(ValueError, match="give each one the same data"):
            mixed.log_likelihood()


def test_members_keep_their_own_params_and_a_point_takes_one_draw():
    def model(x, y=None):
        mean = pyro.sample("w", dist.Normal(0.0, 1.0)) * x + pyro.param("shift", torch.zeros(()))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    x = torch.randn(10)
    members = [quick_fit(model, x, x + shift, AutoDelta(model), lr=0.5) for shift in (-5, 5)]
    mixed = bnn.ensemble(members)
    lines = [m.params["AutoDelta.w"] * x + m.params["shift"] for m in members]
    prediction = mixed.predict(x)
    assert prediction.draws == 2
    torch.testing.assert_close(prediction.epistemic, (lines[0] - lines[1]).square() / 4)
    assert mixed.params["0.shift"] < -1 < 1 < mixed.params["1.shift"]
    assert mixed.diagnostics.seconds == sum(each.diagnostics.seconds for each in members)


def test_members_that_came_out_the_same_are_warned_of():
    models, x = [regression(), regression()], torch.randn(9, 2)
    with pytest.warns(RuntimeWarning, match="the same weights"):
        bnn.ensemble(quick_fit(model, x, x[:, 0], AutoDelta(model)) for model in models)


def test_a_guide_draws_and_an_inner_ensemble_weigh_the_same():
    case = Linear.simulate()
    far = [bnn.from_draws(case.model, {"w": torch.full((1, 3), value)}) for value in (4.0, -2.0)]
    stored = bnn.from_draws(case.model, {"w": torch.arange(21.0).reshape(7, 3)})
    mixed = bnn.ensemble([case.exact_posterior(), stored, bnn.ensemble(far)])
    expected = (case.mean.float() + torch.tensor([9.0, 10, 11]) + 1) / 3
    torch.testing.assert_close(
        mixed.predict(torch.eye(3), seed=0).mean, expected, atol=0.01, rtol=0
    )


@pytest.mark.filterwarnings("ignore:ensemble")
def test_likelihoods_of_different_families_mix():
    net, x = mlp(2, 1), torch.randn(3, 2)
    mixed = bnn.ensemble([point(net), point(net, bnn.likelihoods.StudentT(3.0, df=1.0))])
    reach = mixed.predict(x, seed=0).interval(0.8)[1] - net(x).detach()
    below = (dist.Normal(0.0, 0.5).cdf(reach) + dist.Cauchy(0.0, 3.0).cdf(reach)) / 2
    torch.testing.assert_close(below, torch.full((3, 1), 0.9), atol=0.015, rtol=0)


def test_one_of_several_sites_is_scored():
    def model(x, a=None, b=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("a", dist.Normal(w * x, 1.0), obs=a)
            pyro.sample("b", dist.Bernoulli(logits=w * x), obs=b)

    x, b, w = torch.randn(6), torch.ones(6), torch.tensor([[1.0], [-2.0]])
    mixed = bnn.ensemble(bnn.from_draws(model, {"w": v}, data=(x, {"a": x, "b": b})) for v in w)
    prediction, expected = mixed.predict(x, site="b"), (w * x).sigmoid().mean(0)
    torch.testing.assert_close(prediction.log_prob(b), expected.log())
    score = bnn.classification.brier_score(prediction, b)
    assert score.value == pytest.approx(float((1 - expected).square().mean()))


@given(st.integers(1, 5), st.integers(1, 12), st.integers(0, 99))
def test_draws_are_shared_evenly_and_follow_the_seed(size, count, seed):
    model = Linear(torch.zeros(1, 1), torch.zeros(1)).model
    mixed = bnn.ensemble(bnn.from_draws(model, {"w": [[float(i)]]}) for i in range(size))
    draws = mixed.sample(count, seed=seed)["w"][:, 0]
    shares = draws.long().bincount(minlength=size)
    assert (len(draws), int(shares.max() - shares.min())) == (count, int(count % size > 0))
    assert [float(f(torch.ones(1, 1))) for f in mixed.functions(count, seed=seed)] == draws.tolist()


def test_it_is_exported_and_compared():
    x, y = torch.randn(20, 2), torch.randint(3, (20,))
    nets, likelihood = [mlp(2, 4, 3) for _ in range(2)], bnn.likelihoods.Categorical()
    mixed = bnn.ensemble([point(net, likelihood, data=(x, y)) for net in nets])
    tree = mixed.to_arviz(seed=0)
    assert (tree.attrs["approximate"], tree.attrs["inference_method"]) == (1, "ensemble")
    for chain, net in enumerate(nets):
        assert torch.equal(torch.tensor(tree.posterior["0.weight"].values[chain, 0]), net[0].weight)
        by_hand = dist.Categorical(logits=net(x)).log_prob(y).detach()
        torch.testing.assert_close(torch.tensor(tree.log_likelihood["y"].values[chain, 0]), by_hand)
    model = bnn.BNN(mlp(2, 5, 3), likelihood)
    dropout = bnn.from_guide(model, bnn.guides.Dropout(model, p=0.2), data=(x, y))
    unlike = bnn.ensemble([mixed, dropout])
    assert unlike.predict(x[:2]).draws == 1000
    with pytest.raises(ValueError, match=r"member 0 has the site '0\.weight' in shape \(4, 2\)"):
        unlike.sample(2)
    report = bnn.compare({"alike": mixed, "unlike": unlike}, test=(x, y), draws=8, seed=0)
    probs = torch.stack([net(x).softmax(-1) for net in nets]).mean(0).detach()
    expected = float(probs[torch.arange(20), y].log().mean())
    assert report.table["test_log_density"]["alike"] == pytest.approx(expected, rel=1e-5)
    assert all("ensemble" in report.notes["alike"][name] for name in ("free_energy", "elpd_loo"))
    assert {"marginals", "risk_coverage"} <= report.plot().keys()


def test_fitted_rows_weigh_the_members_equally_too():
    nets, x = [mlp(2, 1) for _ in range(3)], torch.randn(9, 2)
    mixed = bnn.ensemble(point(net, data=(x, x[:, :1])) for net in nets)
    expected = torch.stack([net(x) for net in nets]).mean(0).detach()
    torch.testing.assert_close(mixed.predict_fitted("y", draws=4, seed=0).mean, expected)


def test_a_calibration_is_not_dropped_in_silence():
    x = torch.randn(9, 2)
    fit = quick_fit(regression(), x, x[:, 0])
    with pytest.raises(ValueError, match="member 1 is calibrated"):
        bnn.ensemble([fit, fit.calibrate(x, x[:, 0])])
    with pytest.raises(ValueError, match="an ensemble mixes its members' draws"):
        bnn.ensemble([fit, fit]).predict(x, method="single_pass")


def test_members_that_cannot_mix_are_named():
    x, y, classes = torch.randn(9, 2), torch.zeros(9).long(), bnn.likelihoods.Categorical()
    with pytest.raises(ValueError, match=r"member 0 it is .*3 classes.*member 1 .*4 classes"):
        bnn.ensemble([point(mlp(2, size), classes, data=(x, y)) for size in (3, 4)])
    with pytest.raises(ValueError, match=r"disagree on the site 'y'.*\(rows, 1\).*\(rows, 2\)"):
        bnn.ensemble([point(mlp(2, size)) for size in (1, 2)]).predict(x)
    with pytest.raises(ValueError, match="at least one member"):
        bnn.ensemble([])
    with pytest.raises(TypeError, match="member 1 is a Sequential"):
        bnn.ensemble([point(mlp(2, 1)), mlp(2, 1)])
    with pytest.raises(TypeError, match="a list of posteriors"):
        bnn.ensemble(point(mlp(2, 1)))
