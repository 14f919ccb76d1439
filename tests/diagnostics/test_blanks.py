"""What is left blank and why, what is refused, and how it all reads."""

import csv
import math

import pytest
import torch

import pyro_bnn as bnn
from pyro_bnn.posterior.estimate import format_estimate


def compare(posteriors, **options):
    return bnn.compare(posteriors, **{"seed": 0, "draws": 200} | options)


def test_every_blank_has_its_reason_and_nothing_else_has(linear):
    report = compare(
        {
            "draws": linear.exact(),
            "few": linear.exact(30),
            "point": linear.guide(widen=0),
            "narrow": linear.guide(shift=6, widen=0.7),
            "no data": linear.guide(data=None),
            "prior": bnn.prior(linear.model, linear.data[0]),
        },
        test=linear.test,
    )
    table, notes = report.table, report.notes
    values = table[[name for name in table.columns if not name.endswith("_se")]]
    assert {name: set(reasons) for name, reasons in notes.items()} == {
        name: set(row.index[row.isna()]) for name, row in values.iterrows()
    }
    for name, column, reason in [
        ("draws", "free_energy", "no density"),
        ("draws", "generalisation_gap", "no reference"),
        ("draws", "distance", "no reference"),
        ("draws", "seconds", "not fitted here"),
        ("draws", "converged", "not judged"),
        ("few", "elpd_loo", "at least 100 draws"),
        ("point", "free_energy", "point mass"),
        ("point", "elpd_loo", "point mass"),
        ("narrow", "elpd_loo", "Pareto k exceeds 0.7"),
        ("no data", "free_energy", "data=(x, y)"),
        ("no data", "pareto_k", "data=(x, y)"),
        ("prior", "elpd_loo", "fitted to no rows"),
    ]:
        assert reason in notes[name][column]
        assert reason in " ".join(str(report).split())
    assert table.pareto_k["narrow"] > 0.7
    assert table[["test_log_density", "coverage", "rmse"]].notna().all(axis=None)


def test_without_test_rows_nothing_is_scored_on_the_fitted_ones(linear):
    notes = compare({"guide": linear.guide(), "nuts": linear.nuts()}, truth=linear).notes["guide"]
    held_out = {
        "test_log_density",
        "generalisation_gap",
        "generalisation_error",
        "coverage",
        "rmse",
    }
    assert {column for column, reason in notes.items() if "no test rows" in reason} == held_out


def test_nothing_is_measured_against_an_unconverged_run(linear):
    posteriors = {"guide": linear.guide(), "nuts": linear.nuts(converged=False)}
    report = compare(posteriors, test=linear.test, sites=["w"])
    for column in ("generalisation_gap", "distance", "mean_error[w]", "spread_ratio[w]"):
        assert report.table[[column, f"{column}_se"]].isna().all(axis=None)
        assert report.notes["guide"][column] == "the reference 'nuts' has not converged"
    assert report.table.converged["nuts"] == 0
    assert str(report).splitlines()[1].strip() == "NOT CONVERGED"
    assert "R-hat of the predictions is 1.90" in str(report)


def test_the_reference_is_a_converged_run_unless_one_is_given(linear):
    runs = {"bad": linear.nuts(converged=False), "good": linear.nuts(), "later": linear.nuts()}
    assert compare(runs, draws=20).reference == "good"
    assert compare(runs, draws=20, reference=runs["later"]).reference == "later"
    outside = compare(runs, draws=20, reference=linear.exact())
    assert list(outside.table.index) == [*runs, outside.reference]


def test_fits_to_other_rows_have_no_free_energy_beside_the_reference(linear, make_linear):
    posteriors = {"other": make_linear(seed=1).guide(), "same": linear.guide()}
    report = compare(posteriors | {"nuts": linear.nuts()}, test=linear.test)
    for column in ("free_energy", "importance_bound", "elpd_loo"):
        assert "other rows than 'nuts'" in report.notes["other"][column]
    assert report.table.free_energy["same"] == pytest.approx(linear.free_energy)
    assert report.table.generalisation_gap["other"] > 0


def test_a_fit_loaded_without_rows_shows_its_saved_free_energy(linear, make_linear, tmp_path):
    def loaded(case, *draws):
        guide = bnn.guides.MeanField(case.model)
        fit = bnn.svi(case.model, guide, *case.data, steps=1, engine="eager", seed=0)
        estimates = [fit.free_energy(draws=count, seed=5) for count in draws]
        fit.save(tmp_path / "fit")
        return bnn.load(tmp_path / "fit", case.model), estimates

    same, (_, precise) = loaded(linear, 10, 500)
    fits = {"same": same, "other": loaded(make_linear(seed=1), 10)[0], "none": loaded(linear)[0]}
    for first in ({}, {"with rows": linear.guide()}):
        report = compare(first | fits, draws=20)
        assert tuple(report.table.loc["same", ["free_energy", "free_energy_se"]]) == precise[:2]
        assert f"other rows than {[*first, 'same'][0]!r}" in report.notes["other"]["free_energy"]
        assert "data=(x, y)" in report.notes["none"]["free_energy"]


def test_chains_that_never_moved_give_no_loo(linear):
    stuck = linear.nuts(False, draws={"w": linear.draws(2)["w"].repeat_interleave(100, 0)})
    assert "repeat too much" in compare({"stuck": stuck}).notes["stuck"]["elpd_loo"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda x, y: {"posteriors": {}}, ValueError, "nothing to compare"),
        (lambda x, y: {"posteriors": [1]}, TypeError, "must be a dict"),
        (lambda x, y: {"posteriors": {"a": 1}}, TypeError, "not a Posterior"),
        (lambda x, y: {"reference": "nutz"}, ValueError, r"one of \['fit'\]"),
        (lambda x, y: {"sites": ["W"]}, ValueError, r"nearest are \['w'\]"),
        (lambda x, y: {"truth": "tanh"}, TypeError, "Problem"),
        (lambda x, y: {"draws": 0}, ValueError, "draws must be"),
        (lambda x, y: {"test": x}, TypeError, "must be a pair"),
        (lambda x, y: {"test": (x, None)}, ValueError, "needs its targets"),
        (lambda x, y: {"test": (x[:, :1], y)}, ValueError, "'fit' cannot score"),
        (lambda x, y: {"test": (x, y[:-1])}, ValueError, "'fit' cannot score"),
        (lambda x, y: {"test": (x, y[:, None])}, ValueError, "'fit' cannot score"),
        (lambda x, y: {"test": (x, y * torch.nan)}, ValueError, "test row 0 scores NaN"),
    ],
)
def test_bad_input_is_refused(linear, options, error, message):
    with pytest.raises(error, match=message):
        bnn.compare(**{"posteriors": {"fit": linear.exact(20)}} | options(*linear.test))


def test_test_rows_that_lack_a_site_are_refused(two_sites):
    x, y = two_sites.test
    with pytest.raises(ValueError, match="no value for the site 's'"):
        compare({"fit": two_sites.posterior}, test=(x, {"height": y["height"]}))


def test_a_truth_that_sums_its_rows_is_refused(linear):
    truth = bnn.singular.Problem(linear.model, print, true_log_prob=lambda x, y: y.sum())
    with pytest.raises(ValueError, match="one value for each of 40 rows"):
        compare({"fit": linear.guide()}, truth=truth)


def test_many_long_names_keep_within_the_width(linear):
    names = [f"guide number {index} " + "with a long name " * index for index in range(7)]
    text = str(compare(dict.fromkeys(names, linear.guide(widen=1.2)), draws=20))
    assert max(map(len, text.splitlines())) <= 100
    assert sum(line.count("±") for line in text.splitlines() if line.startswith("free_e")) == 7


@pytest.mark.parametrize(
    ("value", "stderr", "text"),
    [
        (143.39312, 0.0321, "143.393 ± 0.032"),
        (-123456.7, 250.0, "-123457 ± 250"),
        (-1e-6, 0.05, "0.000 ± 0.050"),
        (31.25, 1e-15, "31.25000 ± 0.00000"),
        (2.5e9, 3e7, "2.5e+09 ± 3e+07"),
        (-math.inf, math.nan, "-inf"),
    ],
)
def test_values_are_rounded_to_their_error(value, stderr, text):
    assert format_estimate(value, stderr) == text


def test_no_name_becomes_a_formula_in_the_csv(linear, tmp_path, monkeypatch):
    monkeypatch.setattr("pyro_bnn.diagnostics.plots.PLOTS", {})
    names = ["=1+1", "+a", "-b", "@c", "plain, with a comma"]
    report = compare(dict.fromkeys(names, linear.guide()), draws=20)
    with report.save(tmp_path)[0].open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["posterior"] for row in rows] == ["'=1+1", "'+a", "'-b", "'@c", names[-1]]
    assert float(rows[0]["free_energy"]) == report.table.free_energy["=1+1"]
