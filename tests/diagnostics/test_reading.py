"""The plain reading, on posteriors whose faults are known by construction."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import pyro_bnn as bnn
from pyro_bnn.diagnostics.ranking import _miscoverage, rank
from pyro_bnn.posterior.estimate import Estimate


def compare(posteriors, **options):
    return bnn.compare(posteriors, **{"seed": 0, "draws": 400, "anneal": False} | options)


def said(report):
    return " ".join(str(report).split())


def test_the_exact_guide_is_recommended_and_the_shifted_one_is_behind(linear):
    posteriors = {"moved": linear.guide(shift=4), "exact": linear.guide(), "nuts": linear.nuts()}
    text = said(compare(posteriors, test=linear.test))
    assert "nuts passed its convergence checks" in text
    assert "posterior. exact can stand in for it" in text
    assert "exact has the lowest free energy" in text
    assert text.count("Behind: moved by") == 3
    assert "The 90% intervals of moved are too narrow" in text


def test_the_best_of_poor_guides_is_not_recommended(linear):
    posteriors = {"point": linear.guide(widen=0), "far": linear.guide(2), "nuts": linear.nuts()}
    text = said(compare(posteriors, test=linear.test))
    assert "No other fit reproduces its predictions" in text
    assert "Nearest to it: point." in text


def test_an_unconverged_fit_is_neither_reference_nor_winner(linear):
    posteriors = {"a": linear.guide(1), "b": linear.guide(6), "nuts": linear.nuts(converged=False)}
    text = said(compare(posteriors, test=linear.test))
    assert "a predicts the test rows best. Nothing here checks" in text
    assert "Warning: nuts has not converged: R-hat of the predictions is 1.90" in text
    assert "nuts has not converged, but predicts" not in said(
        compare({"a": linear.exact(), "nuts": posteriors["nuts"]}, test=linear.test)
    )
    text = said(compare({"b": posteriors["b"], "nuts": posteriors["nuts"]}, test=linear.test))
    assert "nuts has not converged, but predicts the test rows better than b" in text
    assert "trust none" in said(compare({"nuts": posteriors["nuts"]}))
    assert "No fit can be recommended" in said(compare({"a": linear.exact(), "b": linear.exact()}))


def test_draws_of_one_posterior_tie_however_many_test_rows_there_are(make_linear):
    linear = make_linear(rows=10, test_rows=20_000)
    report = compare({name: linear.exact(100) for name in "abc"}, test=linear.test, draws=100)
    a, b, c = (fit.test_log_prob for fit in report._study.fits)
    assert stats.ttest_rel(a, b).pvalue < 1e-3 or stats.ttest_rel(a, c).pvalue < 1e-3
    assert "The test rows do not tell" in said(report)
    assert "Behind" not in said(report)


def test_the_monte_carlo_error_is_the_spread_between_sets_of_draws(make_linear):
    linear = make_linear(rows=10)
    (x, y), means = linear.test, []
    for _ in range(200):
        rows = torch.distributions.Normal(linear.draws(100)["w"] @ x.T, 0.5).log_prob(y)
        means.append(float((rows.logsumexp(0) - math.log(100)).mean()))
    report = compare({name: linear.exact(100) for name in "abcd"}, test=linear.test, draws=100)
    found = np.mean([fit.test_noise for fit in report._study.fits])
    assert found == pytest.approx(np.std(means), rel=0.3)


def test_a_known_truth_sharpens_the_ranking(linear):
    posteriors = {"exact": linear.guide(), "wide": linear.guide(widen=1.5)}
    report = compare(posteriors, test=linear.test, truth=linear)
    best = report.table.generalisation_error.idxmin()
    assert f"{best} has the lowest generalisation error" in said(report)


@pytest.mark.parametrize("count", [2, 6])
def test_noise_alone_breaks_a_tie_one_time_in_twenty_at_most(count):
    rng = np.random.default_rng(0)
    draws = (dict(enumerate(rng.normal(size=count))) for _ in range(3000))
    share = np.mean([bool(rank(losses, lambda *_: 2**0.5).behind) for losses in draws])
    assert 0.025 < share < 0.06


@pytest.mark.parametrize(
    ("inside", "rows", "side"), [(10, 10, 0), (8, 10, 0), (5, 10, -1), (100, 100, 1), (85, 100, 0)]
)
def test_coverage_is_judged_by_the_binomial_law(inside, rows, side):
    assert (stats.binomtest(inside, rows, 0.9).pvalue < 0.05) == bool(side)
    assert _miscoverage(Estimate.of_mean(np.arange(rows) < inside), rows, 0.05) == side


def test_few_test_rows_are_warned_of(make_linear):
    linear = make_linear(test_rows=8)
    assert "With only 8 test rows" in said(compare({"a": linear.exact()}, test=linear.test))


def test_several_sites_priors_and_ensembles_are_read(two_sites):
    fit = two_sites.posterior
    posteriors = {"fit": fit, "twice": bnn.ensemble([fit, fit]), "same": fit}
    posteriors["prior"] = bnn.prior(two_sites.model, two_sites.data[0])
    text = said(compare(posteriors, test=two_sites.test, reference="fit", draws=None))
    assert "fit is the reference. twice and same can stand in for it" in text
