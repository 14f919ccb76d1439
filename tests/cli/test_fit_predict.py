"""`fit` and `predict`, from a CSV file to a CSV file."""

import io
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from safetensors.torch import load_file

from pyro_bnn.cli import main, methods
from pyro_bnn.cli.table import TableOptions, read_table

NOISE = 200


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def fit(folder, frame, *options, steps):
    """The paths, and the posterior as it was before it was saved."""
    table, saved, made = folder / "rows.csv", folder / "new" / "rows.fit", []
    frame.to_csv(table, index=False)

    def keep(*arguments, fit=methods.Plan.fit):
        made.append(fit(*arguments))
        return made[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(methods.Plan, "fit", keep)
        result = run("fit", table, "--out", saved, "--hidden", 4, "--steps", steps, *options)
    assert made[-1].diagnostics.steps <= steps
    assert result.exit_code == 0, result.output
    return SimpleNamespace(table=table, saved=saved, posterior=made[-1], told=result.stderr)


def predict(saved, table, *options):
    result = run("predict", saved, table, *options)
    assert result.exit_code == 0, result.output
    return pd.read_csv(io.StringIO(result.stdout)), result.stderr


def houses(rows, seed):
    rng = np.random.default_rng(seed)
    signal, noise = rng.normal(size=(2, rows))
    side = rng.choice(["east", "west"], rows)
    cost = 5e4 + 1e3 * signal + 800 * (side == "west") + NOISE * noise
    names = [f"house {row}" for row in range(rows)]
    return pd.DataFrame({"name": names, "time": 1e9 + signal, "side": side, "Cost": cost})


@pytest.fixture(scope="module")
def costs(tmp_path_factory):
    options = "--target", "cost", "--method", "mean-field"
    return fit(tmp_path_factory.mktemp("costs"), houses(400, 0), *options, steps=4000)


def test_predictions_are_in_the_targets_units_and_cover_new_rows(costs, tmp_path):
    assert "400 rows to fit;" in costs.told
    new = houses(1000, 1)
    new.iloc[:, ::-1].rename(columns=str.upper).to_csv(
        tmp_path / "new.csv", sep=";", decimal=",", index=False
    )
    found, _ = predict(costs.saved, tmp_path / "new.csv", "--level", 0.8)
    assert found["NAME"].tolist() == new["name"].tolist()
    assert (found["Cost_mean"] - new["Cost"]).std() == pytest.approx(NOISE, rel=0.2)
    assert found["Cost_aleatoric_sd"].mean() == pytest.approx(NOISE, rel=0.25)
    assert 0 < found["Cost_epistemic_sd"].mean() < NOISE / 2
    inside = new["Cost"].between(found["Cost_low"], found["Cost_high"])
    assert inside.mean() == pytest.approx(0.8, abs=0.07)


def test_the_file_predicts_as_the_fit_did(costs):
    x = read_table(costs.table, TableOptions("Cost")).x
    expected = costs.posterior.predict(x, seed=0)
    found, _ = predict(costs.saved, costs.table)
    np.testing.assert_allclose(found["Cost_mean"], expected.mean.ravel(), rtol=1e-6)
    np.testing.assert_allclose(found["Cost_epistemic_sd"] ** 2, expected.epistemic.ravel(), 1e-3)


def test_each_row_gets_one_row_and_an_unknown_one_says_why(costs, tmp_path):
    (tmp_path / "new.csv").write_text("time,side,=x\n1e9,north,-1\n1e9,east,=1+1\n,west,@a\n")
    result = run("predict", costs.saved, tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    assert "never saw ('north') on line 2" in result.stderr
    found = pd.read_csv(tmp_path / "out.csv")
    assert found["'=x"].tolist() == ["-1", "'=1+1", "'@a"]
    assert found["Cost_mean"].isna().tolist() == [True, False, True]
    assert found["Cost_mean"][1] == pytest.approx(5e4, abs=NOISE)
    assert found["Cost_note"][2] == "time is missing"
    again, told = predict(costs.saved, tmp_path / "out.csv")
    pd.testing.assert_frame_equal(again, found)
    assert "take the place of" in told


def test_classes_get_their_probabilities(tmp_path):
    labels = np.arange(150) % 3
    x = np.random.default_rng(0).normal(size=(150, 3)) + 5 * np.eye(3)[labels]
    frame = pd.DataFrame(x, columns=["a", "b", "c"]).assign(kind=np.array(["r", "p", "q"])[labels])
    fitted = fit(tmp_path, frame, "--target", "kind", "--method", "dropout", steps=1500)
    found, _ = predict(fitted.saved, fitted.table)
    assert (found["kind_class"] == frame["kind"]).mean() > 0.95
    probs = found[["kind_p_p", "kind_p_q", "kind_p_r"]]
    assert probs["kind_p_r"][labels == 0].mean() > 0.8
    np.testing.assert_allclose(probs.sum(axis=1), 1, rtol=1e-5)
    parts = found["kind_epistemic_nats"] + found["kind_aleatoric_nats"]
    np.testing.assert_allclose(parts, -(probs * np.log(probs)).sum(axis=1), atol=1e-5)


def test_a_bad_path_or_file_is_refused_before_any_work_and_nothing_is_lost(
    costs, tmp_path, monkeypatch
):
    monkeypatch.setattr(methods.Plan, "fit", partial(pytest.fail, "a fit was started"))
    (tmp_path / "table.csv").write_bytes(costs.table.read_bytes())
    (tmp_path / "cut.fit").write_bytes(costs.saved.read_bytes()[:-20])
    costs.posterior.save(tmp_path / "python.fit")
    kept = [costs.table, costs.saved, tmp_path / "table.csv"]
    before = [path.read_bytes() for path in kept]
    fitting, predicting = ["fit", costs.table, "--target", "cost"], ["predict", costs.saved]
    comparing = ["compare", tmp_path / "table.csv", "--target", "cost"]
    for arguments, message in [
        ([*fitting, "--out", costs.saved], "exists; choose another --out, or pass --force"),
        ([*fitting, "--out", costs.table, "--force"], "is an input of this command"),
        ([*fitting, "--out", costs.table / "a.fit"], "cannot write to"),
        ([*fitting, "--out", tmp_path / ("a" * 300)], "cannot write to"),
        ([*fitting, "--out", tmp_path], "is a directory"),
        ([*comparing, "--out", tmp_path, "--force"], "is an input of this command"),
        (["compare", "tanh", "--out", tmp_path], "table.csv exists"),
        (["sweep", "tanh", "--out", tmp_path], "table.csv exists"),
        ([*predicting, costs.table, "--out", costs.saved, "--force"], "is an input"),
        ([*predicting, costs.table, "--level", "nan"], "between 0 and 1"),
        (["predict", costs.table, costs.saved], "no posterior that pyro-bnn saved"),
        (["predict", tmp_path / "cut.fit", costs.table], "truncated or damaged"),
        (["predict", tmp_path / "python.fit", costs.table], "not saved by `pyro-bnn fit`"),
    ]:
        result = run(*arguments)
        assert result.exit_code != 0
        assert message in result.stderr
    assert [path.read_bytes() for path in kept] == before


def test_the_default_fit_of_centred_columns_opens_again_and_holds_no_rows(tmp_path):
    x = np.linspace(-1, 1, 37)
    made = fit(tmp_path, pd.DataFrame({"x": x, "y": x**3}), "--target", "y", steps=20)
    assert "fitted collapsed" in made.told
    assert not any(37 in tensor.shape for tensor in load_file(made.saved).values())
    expected = made.posterior.predict(x[:, None], seed=0).mean.numpy().ravel()
    assert predict(made.saved, made.table)[0]["y_mean"].to_numpy() == pytest.approx(
        expected, abs=1e-4
    )
