import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
from cases import ROOT, run_python
from click.testing import CliRunner
from distributed import LocalCluster
from matplotlib.figure import Figure

from pyro_bnn.cli import main, methods
from pyro_bnn.diagnostics import comparison


def compare(*arguments):
    return CliRunner().invoke(main, ["compare", *map(str, arguments)], catch_exceptions=False)


def table_of(folder, *arguments):
    result = compare(*arguments, "--out", folder)
    assert result.exit_code == 0, result.output
    assert (folder / "table.txt").read_text().strip() in result.stdout
    return pd.read_csv(folder / "table.csv", index_col=0)


@pytest.fixture
def unpainted(monkeypatch):
    """Each plot is made, but not turned into pixels, which is most of its cost."""
    blank = comparison.as_png(Figure(figsize=(1, 1)))
    monkeypatch.setattr(comparison, "as_png", lambda figure: blank)


def test_a_built_in_problem_compares_guides_with_nuts(tmp_path, monkeypatch):
    for name in ("gaussian-flow", "gamma-flow"):
        small = partial(methods.GUIDES[name], couplings=2, width=8)
        monkeypatch.setitem(methods.GUIDES, name, small)
    table = table_of(tmp_path, "tanh", "--rows", 100, "--draws", 300)
    assert (
        " ".join(table.index)
        == "mean-field full-covariance gaussian-flow gamma-flow collapsed nuts"
    )
    gaps = table["variational_gap"]
    assert -0.3 < gaps["collapsed"] < 0.5 < gaps["gamma-flow"] < gaps["mean-field"]
    assert table["converged"].all()
    assert table["generalisation_error"].between(-0.02, 0.1).all()
    assert {"free_energy.png", "predictions.png", "traces.png", "report.html"} <= {
        p.name for p in tmp_path.iterdir()
    }


@pytest.mark.parametrize("path", sorted((ROOT / "models").glob("*.py")), ids=lambda path: path.stem)
def test_each_example_model_comes_near_its_truth(tmp_path, path, unpainted):
    table = table_of(tmp_path, path, "--rows", 300, "--method", "mean-field", "--steps", 2000)
    assert -0.03 < table.loc["mean-field", "generalisation_error"] < 0.15


def test_a_regression_is_reported_in_the_tables_own_units(tmp_path):
    rng = np.random.default_rng(0)
    signal, noise = rng.normal(size=(2, 600))
    frame = pd.DataFrame(
        {"time": 1e9 + signal, "same": 3, "cost $": 5e4 + 1e3 * signal + 200 * noise}
    )
    frame.to_csv(tmp_path / "rows.csv", index=False)
    options = "--target", "cost $", "--hidden", 5, "--method", "collapsed", "--steps", 600
    row = table_of(tmp_path / "out", tmp_path / "rows.csv", *options).loc["collapsed"]
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "is the same in every row, so it is left out" in page
    assert row["rmse"] == pytest.approx(200, rel=0.25)
    assert row["test_log_density"] == pytest.approx(
        -np.log(200 * (2 * np.pi * np.e) ** 0.5), abs=0.3
    )


def test_text_targets_are_classified(tmp_path, unpainted):
    labels = np.arange(150) % 3
    x = np.random.default_rng(0).normal(size=(150, 3)) + 5 * np.eye(3)[labels]
    frame = pd.DataFrame(x, columns=["a", "b", "c"]).assign(kind=np.array(["p", "q", "r"])[labels])
    frame.to_csv(tmp_path / "rows.csv", index=False)
    options = "--target", "kind", "--hidden", 4, "--draws", 100, "--no-anneal"
    options += "--method", "mean-field", "--method", "nuts", "--steps", 1000
    table = table_of(tmp_path / "out", tmp_path / "rows.csv", *options)
    assert (table["accuracy"] > 0.9).all()
    assert table["calibration_error"].notna().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tan"], "neither a file nor a built-in problem"),
        (["tanh", "--target", "y"], "--target is for a CSV file"),
        (["tanh", "--method", "laplace"], "laplace is for a CSV file"),
        (["tanh", "--target-accept", 1], "not in the range"),
        (["tanh", "--checkpoint", ROOT / "README.md" / "kept"], "README.md"),
        ([ROOT / "pyro_bnn" / "version.py"], "must define `problem`"),
        (["tanh", "--out", ROOT / "README.md" / "out"], "cannot write to"),
    ],
)
def test_bad_arguments_fail_at_once(arguments, message):
    result = compare(*arguments)
    assert result.exit_code != 0
    assert message in result.output
    assert "fitted" not in result.output


def test_a_comparison_resumes_from_its_checkpoints_and_refuses_another_runs(tmp_path):
    options = "two_weight", "--rows", 20, "--method", "mean-field", "--checkpoint", tmp_path / "new"
    first, second = (compare(*options, "--steps", 50).stdout for _ in range(2))
    assert "svi, compiled, 50 steps" in first
    assert first.partition("seconds")[0] == second.partition("seconds")[0]
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["mean-field.checkpoint"]
    assert "another run: it has steps=50, not 60" in compare(*options, "--steps", 60).stderr


def test_nuts_gets_its_options(monkeypatch):
    def nuts(*arguments, warmup, draws, target_accept, **others):
        raise ValueError(f"{warmup}, {draws}, {target_accept}")

    monkeypatch.setattr(methods, "nuts", nuts)
    result = compare("two_weight", "--method", "nuts", "--draws", 70, "--target-accept", 0.95)
    assert "nuts failed: 70, 70, 0.95" in result.stderr


def test_an_error_in_the_users_file_names_its_line(tmp_path):
    (tmp_path / "mine.py").write_text("a = 1\nproblem = a / 0\n")
    assert "mine.py, line 2: ZeroDivisionError" in compare(tmp_path / "mine.py").output
    (tmp_path / "mine.py").write_text("a = (\n")
    assert "(mine.py, line 1)" in compare(tmp_path / "mine.py").output


def test_ctrl_c_ends_the_command_though_a_thread_is_busy(tmp_path):
    (tmp_path / "slow.py").write_text(
        """
import time
from pyro_bnn.singular import Problem

def simulate(n):
    print("busy", flush=True)
    time.sleep(600)

problem = Problem(print, simulate)
"""
    )
    code = "import signal; signal.signal(2, signal.default_int_handler); "
    code += "import pyro_bnn.cli.__main__"
    command = [sys.executable, "-c", code, "sweep", tmp_path / "slow.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "busy\n"
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 130
        finally:
            process.kill()
        assert process.stderr.read().strip() == "Interrupted"


def test_help_imports_nothing_heavy():
    code = """
import sys
from pyro_bnn.cli import main
main(["compare", "--help"], standalone_mode=False)
print(bool({"torch", "numpy", "pandas"} & set(sys.modules)))
"""
    assert run_python(code).split()[-1] == "False"


def test_a_sweep_writes_its_coefficients_and_resumes(tmp_path):
    options = "--size 50 --size 400 --seeds 2 --steps 300 --method mean-field --out"
    command = ["sweep", "two_weight_regular", *options.split(), str(tmp_path)]
    first, second = (CliRunner().invoke(main, command, catch_exceptions=False) for _ in range(2))
    assert first.stdout == second.stdout
    assert len(list((tmp_path / "cells").iterdir())) == 4
    (row,) = pd.read_csv(tmp_path / "coefficients.csv").itertuples()
    assert row.lambda_vfe_low < row.rlct < row.lambda_vfe_high
    assert "neither a file nor" in CliRunner().invoke(main, ["sweep", "tan"]).output


def test_a_sweep_runs_on_the_dask_cluster_that_is_named(tmp_path):
    options = "--size 50 --size 400 --seeds 2 --steps 300 --method mean-field"
    command = ["sweep", "two_weight_regular", *options.split(), "--out", str(tmp_path)]
    here = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=1, **here) as cluster:
        found = CliRunner().invoke(main, [*command, "--dask", cluster.scheduler_address])
        ran = cluster.scheduler.n_tasks
    assert found.exit_code == 0, found.output
    assert ran == 2
    (row,) = pd.read_csv(tmp_path / "coefficients.csv").itertuples()
    assert row.lambda_vfe == pytest.approx(row.rlct, abs=0.3)
