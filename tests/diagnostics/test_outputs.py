"""Classes, counts, masks, several sites, and each form that the data may take."""

import math

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_bnn as bnn

# Two rows at 0.95, one of them right, and four at 0.65, three of them right.
PROBS = torch.tensor([[0.95, 0.03, 0.02]] * 2 + [[0.15, 0.65, 0.2]] * 4)
CLASSES = torch.tensor([0, 2, 1, 1, 1, 0])
ERROR = (2 * 0.45 + 4 * 0.1) / 6


def scores(posterior, test, **options):
    return bnn.compare({"fit": posterior}, test=test, seed=0, **options).table.loc["fit"]


@pytest.mark.parametrize(
    ("likelihood", "y"),
    [(dist.Categorical, CLASSES), (dist.OneHotCategorical, torch.eye(3)[CLASSES])],
)
def test_calibration_error_and_accuracy_by_hand(labels, likelihood, y):
    row = scores(labels(likelihood, PROBS, y), (PROBS, y))
    assert row.calibration_error == pytest.approx(ERROR, abs=1e-6)
    assert row.accuracy == pytest.approx(4 / 6)
    assert row.accuracy_se == pytest.approx(math.sqrt(4 / 6 * 2 / 6 / 5))
    assert "coverage" not in row
    assert "rmse" not in row


def test_multi_label_outputs_bin_the_probability_of_a_one(labels):
    x = torch.tensor([[0.25, 0.85]] * 4)
    y = torch.tensor([[0.0, 1.0], [0.0, 1.0], [1.0, 1.0], [1.0, 1.0]])
    row = scores(labels(lambda x: dist.Bernoulli(x).to_event(1), x, y), (x, y))
    assert row.calibration_error == pytest.approx((0.25 + 0.15) / 2, abs=1e-6)
    assert row.accuracy == pytest.approx(0.75)
    assert row.accuracy_se == pytest.approx(float(torch.tensor([1, 1, 0.5, 0.5]).std()) / 2)


def test_dense_labels_leave_out_the_ignored_ones():
    model = bnn.BNN(
        nn.Conv1d(3, 3, 1, bias=False), bnn.likelihoods.Categorical(dim=1, ignore_index=-100)
    )
    x = torch.cat([PROBS, PROBS[:2]]).log().reshape(2, 4, 3).transpose(1, 2)
    y = torch.cat([CLASSES, torch.tensor([-100, -100])]).reshape(2, 4)
    draws = {"weight": torch.eye(3)[:, :, None].expand(20, 3, 3, 1)}
    row = scores(bnn.from_draws(model, draws, data=(x, y)), (x, y))
    assert row.calibration_error == pytest.approx(ERROR, abs=1e-6)
    assert row.accuracy == pytest.approx(4 / 6)


def test_small_counts_are_covered_at_the_nominal_rate(labels):
    x = torch.full((3000,), 0.7)
    y = torch.poisson(x, torch.Generator().manual_seed(0))
    row = scores(labels(dist.Poisson, x[:20], y[:20]), (x, y))
    assert row.coverage == pytest.approx(0.9, abs=0.02)
    assert row.rmse == pytest.approx(float((y - 0.7).square().mean().sqrt()), rel=1e-5)


def test_targets_are_read_as_the_model_observes_them_and_masked_ones_left_out():
    def model(x, seen, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)), pyro.poutine.mask(mask=seen):
            pyro.sample("log_y", dist.Normal(w * x, 1.0), obs=None if y is None else y.log())

    x = {"x": torch.ones(4), "seen": torch.tensor([True, True, True, False])}
    y = torch.tensor([1.0, 2.0, 4.0, 50.0]).exp()
    row = scores(bnn.from_draws(model, {"w": torch.ones(20)}, data=(x, y)), (x, y))
    assert row.rmse == pytest.approx(math.sqrt(10 / 3), rel=1e-5)
    assert row.coverage == pytest.approx(2 / 3)


def test_distance_gives_each_output_its_own_unit():
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1e4).expand([2]).to_event(1))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(x * w, 1.0).to_event(1), obs=y)

    data = torch.arange(1.0, 6.0)[:, None], torch.zeros(5, 2)
    draws = torch.tensor([[1.0, 1000.0], [-1.0, -1000.0]])
    moved, reference = (
        bnn.from_draws(model, {"w": w}, data=data) for w in (draws + torch.tensor([2, 0]), draws)
    )
    row = scores(moved, data, reference=reference)
    assert row.distance == pytest.approx(math.sqrt((4 + 0) / 2), rel=1e-4)


def test_each_observed_site_gets_its_own_columns(two_sites):
    row = scores(two_sites.posterior, two_sites.test, reference="fit")
    (x, group, table), y = two_sites.test
    w, scale = two_sites.draws["w"], two_sites.draws["scale"]
    means = w[:, :1] * x + table[group]
    joint = dist.Normal(means, scale[:, None]).log_prob(y["height"])
    joint += dist.Bernoulli(logits=w[:, 1:] * x).log_prob(y["sick"])
    assert row.test_log_density == pytest.approx(float(joint.exp().mean(0).log().mean()), rel=1e-5)
    errors = means.mean(0) - y["height"]
    assert row["rmse[h]"] == pytest.approx(float(errors.square().mean().sqrt()), rel=1e-5)
    assert row["accuracy[s]"] == pytest.approx(float(((x > 0) == y["sick"]).float().mean()))
    assert row["distance[h]"] == row["distance[s]"] == 0


def test_posteriors_that_cannot_place_a_site_leave_it_blank(two_sites):
    posteriors = {
        "fit": two_sites.posterior,
        "no data": bnn.from_draws(two_sites.model, two_sites.draws),
        "prior": bnn.prior(two_sites.model, two_sites.data[0]),
    }
    report = bnn.compare(posteriors, test=two_sites.test, seed=0)
    assert "keys of y" in report.notes["no data"]["rmse[h]"]
    assert report.notes["prior"]["rmse[h]"] == "it does not observe 'h'"
    assert report.table.test_log_density["no data"] == report.table.test_log_density["fit"]


def test_loaders_and_arrays_give_the_table_of_tensors(linear):
    def loader(pair):
        return DataLoader(TensorDataset(*pair), batch_size=32, shuffle=True)

    draws = linear.draws(200)
    posteriors = {
        "tensors": bnn.from_draws(linear.model, draws, data=linear.data),
        "loader": bnn.from_draws(linear.model, draws, data=loader(linear.data)),
    }
    arrays = pd.DataFrame(linear.test[0].numpy()), linear.test[1].numpy()
    expected, *others = (
        bnn.compare(posteriors, test=test, truth=truth, reference="tensors", seed=0).table
        for test, truth in ((linear.test, linear), (loader(linear.test), linear), (arrays, None))
    )
    assert expected.elpd_loo["loader"] == pytest.approx(expected.elpd_loo["tensors"])
    for found in others:
        pd.testing.assert_frame_equal(found, expected[found.columns], atol=1e-6)


def test_a_posterior_without_data_scores_the_test_rows_alike(linear):
    draws = linear.draws(200)
    posteriors = {
        "with": bnn.from_draws(linear.model, draws, data=linear.data),
        "without": bnn.from_draws(linear.model, draws),
    }
    table = bnn.compare(posteriors, test=linear.test, reference="with", seed=0).table
    for column in ("test_log_density", "rmse", "distance", "generalisation_gap"):
        assert table[column]["without"] == pytest.approx(table[column]["with"], abs=1e-9)
    assert table.coverage["without"] == pytest.approx(table.coverage["with"], abs=0.006)


def test_leave_one_out_bounds_its_draws_on_many_rows(linear, monkeypatch):
    posterior, asked = linear.exact(4000), []
    log_likelihood = posterior.log_likelihood

    def spy(**options):
        asked.append(options["draws"])
        return log_likelihood(**options)

    monkeypatch.setattr(posterior, "log_likelihood", spy)
    monkeypatch.setattr("pyro_bnn.diagnostics.fit.KEPT_ELEMENTS", 40 * 500)
    assert scores(posterior, None).elpd_loo == pytest.approx(float(linear.loo.sum()), abs=0.5)
    assert asked == [500]
