"""Each column against its closed form, on conjugate linear regression."""

import math

import numpy as np
import pytest
import torch

import pyro_bnn as bnn

pytestmark = pytest.mark.filterwarnings("error")


def table(posteriors, **options):
    return bnn.compare(posteriors, seed=0, **options).table


def error_of_mean(values):
    return float(values.std() / math.sqrt(len(values)))


def test_predictive_scores_are_those_of_the_exact_predictive(linear):
    x, y = linear.test
    exact = linear.predictive(x)
    row = table({"exact": linear.exact()}, test=linear.test).loc["exact"]
    assert row.test_log_density == pytest.approx(float(exact.log_prob(y).mean()), abs=0.003)
    assert row.test_log_density_se == pytest.approx(error_of_mean(exact.log_prob(y)), rel=0.02)
    inside = ((y - exact.mean).abs() < 1.6449 * exact.stddev).double()
    assert row.coverage == pytest.approx(float(inside.mean()), abs=0.011)
    assert row.coverage_se == pytest.approx(error_of_mean(inside), rel=0.06)
    squares = (y - exact.mean) ** 2
    assert row.rmse == pytest.approx(float(squares.mean().sqrt()), rel=0.005)
    assert row.rmse_se == pytest.approx(error_of_mean(squares) / (2 * row.rmse), rel=0.02)


def test_free_energy_is_the_evidence_plus_the_kl(linear):
    found = table({"exact": linear.guide(), "moved": linear.guide(shift=0.5, widen=1.3)})
    exact, moved = found.loc["exact"], found.loc["moved"]
    assert exact.free_energy == pytest.approx(linear.free_energy, abs=1e-5)
    assert exact.importance_bound == pytest.approx(linear.free_energy, abs=1e-5)
    assert exact.importance_k == 0
    kl = 2 * ((1.3**2 + 0.5**2 - 1) / 2 - math.log(1.3))
    assert moved.free_energy == pytest.approx(linear.free_energy + kl, abs=4 * moved.free_energy_se)
    assert moved.importance_bound == pytest.approx(linear.free_energy, abs=0.1)
    assert moved.importance_k < 0.5


def test_importance_k_sees_a_guide_that_is_too_narrow(linear):
    found = table({"narrow": linear.guide(shift=2, widen=0.3)}, draws=4000)
    assert found.importance_k["narrow"] > 0.7


def test_loo_is_exact_leave_one_out_for_draws_and_for_a_corrected_guide(linear):
    wrong = linear.guide(shift=1.0, widen=1.8)
    uncorrected = bnn.from_draws(linear.model, wrong.sample(4000, seed=0), data=linear.data)
    posteriors = {"draws": linear.exact(4000), "guide": wrong, "uncorrected": uncorrected}
    found = table(posteriors, draws=4000)
    exact = linear.loo
    for name in ("draws", "guide"):
        assert found.elpd_loo[name] == pytest.approx(float(exact.sum()), abs=0.2)
        assert found.elpd_loo_se[name] == pytest.approx(40 * error_of_mean(exact), rel=0.05)
        assert found.pareto_k[name] < 0.7
    assert not abs(found.elpd_loo["uncorrected"] - float(exact.sum())) < 2


def test_the_gap_is_paired_over_rows(linear):
    posteriors = {"point": linear.guide(shift=1, widen=0), "nuts": linear.nuts()}
    x, y = linear.test
    w = posteriors["point"].sample(1)["w"][0]
    gaps = linear.predictive(x).log_prob(y) - torch.distributions.Normal(x @ w, 0.5).log_prob(y)
    found = table(posteriors, test=linear.test)
    assert found.generalisation_gap["point"] == pytest.approx(float(gaps.mean()), abs=0.003)
    assert found.generalisation_gap_se["point"] == pytest.approx(error_of_mean(gaps), rel=0.06)
    assert found.generalisation_gap["nuts"] == 0


@pytest.mark.parametrize("held_out", [True, False])
def test_distance_and_site_errors_see_both_mean_and_spread(make_linear, held_out):
    linear = make_linear(columns=1)
    cases = {"same": (0, 1), "moved": (2, 1), "point": (0, 0), "both": (3, 5)}
    posteriors = {name: linear.guide(*case) for name, case in cases.items()}
    test = linear.test if held_out else None
    found = table(posteriors | {"nuts": linear.nuts()}, test=test, sites=["w"])
    for name, (shift, widen) in cases.items():
        row = found.loc[name]
        assert row.distance == pytest.approx(math.hypot(shift, widen - 1), abs=0.1, rel=0.08)
        for column, exact in (("mean_error[w]", shift), ("spread_ratio[w]", widen)):
            assert row[column] == pytest.approx(exact, abs=4 * row[f"{column}_se"] + 1e-9)
    assert found["spread_ratio[w]_se"]["same"] == pytest.approx(
        math.sqrt(1 / 2000 + 1 / 4000), rel=0.6
    )


def test_the_error_of_the_distance_is_its_spread_between_runs(make_linear):
    linear = make_linear(columns=1, test_rows=20)
    rows = []
    for _ in range(40):
        moved = {"w": linear.draws(50)["w"] + 2 * linear.covariance[0].sqrt()}
        posteriors = {"moved": bnn.from_draws(linear.model, moved), "exact": linear.exact(50)}
        rows.append(table(posteriors, test=linear.test, reference="exact").loc["moved"])
    spread = np.std([row.distance for row in rows])
    assert np.mean([row.distance_se for row in rows]) == pytest.approx(spread, rel=0.3)


def test_truth_gives_normalised_free_energy_and_generalisation_error(linear):
    truth = bnn.singular.Problem(linear.model, print, true_log_prob=linear.true_log_prob)
    row = table({"exact": linear.guide()}, test=linear.test, truth=truth).loc["exact"]
    x, y = linear.test
    errors = linear.true_log_prob(x, y) - linear.predictive(x).log_prob(y)
    normalised = linear.free_energy + float(linear.true_log_prob(*linear.data).sum())
    assert row.normalised_free_energy == pytest.approx(normalised, abs=1e-5)
    quiet = errors + (-errors).expm1()
    assert row.generalisation_error == pytest.approx(float(quiet.mean()), abs=0.003)
    assert abs(row.generalisation_error - float(errors.mean())) < 3 * error_of_mean(errors)
    assert row.generalisation_error_se == pytest.approx(error_of_mean(quiet), rel=0.06)


def test_the_table_is_numeric_and_follows_the_seed(linear):
    posteriors = {"guide": linear.guide(widen=1.2), "nuts": linear.nuts()}
    first, again = (table(posteriors, test=linear.test, draws=200) for _ in range(2))
    assert first.equals(again)
    assert list(first.index) == ["guide", "nuts"]
    assert set(first.dtypes) == {np.dtype(float)}
    names = list(first.columns)
    errors = [name for name in names if name.endswith("_se")]
    assert [names[names.index(name) - 1] + "_se" for name in errors] == errors
    assert first.loc["nuts", ["seconds", "converged"]].tolist() == [1.5, 1]
