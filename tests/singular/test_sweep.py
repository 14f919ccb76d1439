import importlib
import math
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import Linear
from distributed import Client, LocalCluster
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import pyro_bnn as bnn
from pyro_bnn.inference import compiled_engine
from pyro_bnn.inference.fit import Fit
from pyro_bnn.inference.planning import plan_fit
from pyro_bnn.inference.together import run_together
from pyro_bnn.singular import Method, Problem, Sweep, sweep
from pyro_bnn.singular.sweeps.cells import Batch
from pyro_bnn.singular.sweeps.workers import _Task

TRUTH = torch.tensor([0.5, -1.0])
QUICK = {"mean-field": Method(bnn.guides.MeanField, steps=200)}
EAGER = {"mean-field": Method(bnn.guides.MeanField, steps=3, engine="eager")}
SMALL = {"sizes": [30, 60], "seeds": 2, "test_rows": 50}


def linear_problem(prior=1.0):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, prior).expand([2]).to_event(1))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(x @ w, 0.5), obs=y)

    def simulate(n):
        x = torch.randn(n, 2)
        return x, x @ torch.tensor([0.5, -1.0]) + 0.5 * torch.randn(n)

    def true_log_prob(x, y):
        return dist.Normal(x @ torch.tensor([0.5, -1.0]), 0.5).log_prob(y)

    return Problem(model, simulate, true_log_prob=true_log_prob, rlct=1.0)


def from_numpy(n):
    return np.random.default_rng().normal(size=(n, 2)), np.zeros(n)


def figures(result):
    return result.table.drop(columns="seconds")


@pytest.fixture
def runs(monkeypatch):
    """The size and seeds of each batch that is run."""
    found, run = [], Batch.run
    monkeypatch.setattr(Batch, "run", lambda b: found.append((b.size, b.seeds)) or run(b))
    return found


@pytest.fixture(scope="module")
def serial():
    return figures(sweep(linear_problem(), QUICK, **SMALL))


def test_every_cell_has_its_closed_form():
    problem = linear_problem()
    methods = {"exact": bnn.guides.Collapsed, "nuts": "nuts", "truth": "annealing"}
    table = sweep(problem, methods, sizes=[40], seeds=[3, 7]).table
    assert len(table) == 6
    for row in table.itertuples():
        batch = Batch(problem, None, row.n, (), 5000)
        case, x = Linear(*batch.train(row.seed)), batch.test(row.seed)[0]
        energy = case.free_energy + problem.true_log_prob(case.x, case.y).sum().item()
        error = torch.distributions.kl_divergence(dist.Normal(x @ TRUTH, 0.5), case.predictive(x))
        if row.method != "nuts":
            assert row.normalised_free_energy == pytest.approx(energy, abs=0.25)
        if row.method != "truth":
            assert row.generalisation_error == pytest.approx(
                float(error.mean()), rel=0.25, abs=0.002
            )


def test_a_regular_model_has_half_its_dimension_for_both_coefficients(tmp_path):
    methods = {"=exact $x^$": bnn.guides.Collapsed}
    result = sweep(linear_problem(), methods, sizes=[50, 3000], seeds=12, test_rows=500)
    (row,) = result.coefficients.itertuples()
    assert 0.5 < row.lambda_vfe_low < row.rlct == 1 < row.lambda_vfe_high < 1.5
    assert row.lambda_vge_low < 1 < row.lambda_vge_high < 2.5
    assert f"{row.lambda_vfe:.2f} ({row.lambda_vfe_low:.2f} to" in str(result)
    names = {path.name for path in result.save(tmp_path)}
    assert names == {"table.csv", "coefficients.csv", "coefficients.png", "scaling.png"}
    assert set(pd.read_csv(tmp_path / "table.csv")["method"]) == {"'=exact $x^$"}


def synthetic(slope, noise, rng):
    n = np.repeat([100, 300, 900, 2700], 5)
    energy = 3 + slope * np.log(n) + noise * rng.normal(size=len(n))
    error = slope / n * (1 + noise * rng.normal(size=len(n)))
    columns = {"normalised_free_energy": energy, "generalisation_error": error, "note": ""}
    return Sweep(pd.DataFrame({"problem": "p", "method": "m", "n": n} | columns), {"p": None})


@given(st.floats(0.1, 50), st.integers(0, 99))
def test_the_slopes_are_those_of_least_squares(slope, seed):
    result = synthetic(slope, 0.3, np.random.default_rng(seed))
    table, (row,) = result.table, result.coefficients.itertuples()
    line = stats.linregress(np.log(table["n"]), table["normalised_free_energy"])
    assert row.lambda_vfe == pytest.approx(line.slope)
    through_origin = (table["generalisation_error"] / table["n"]).sum() / (table["n"] ** -2.0).sum()
    assert row.lambda_vge == pytest.approx(through_origin)


def test_the_intervals_cover_the_slope():
    rng = np.random.default_rng(0)
    found = pd.concat(synthetic(2, 0.5, rng).coefficients for _ in range(200))
    for name in ("lambda_vfe", "lambda_vge"):
        assert 0.88 < ((found[f"{name}_low"] < 2) & (found[f"{name}_high"] > 2)).mean() < 0.99


def test_a_divergence_is_quiet_where_supports_agree_and_right_where_they_do_not():
    y = torch.randn(5000)
    ratios = dist.Normal(0.0, 1.0).log_prob(y) - dist.Normal(0.05, 1.0).log_prob(y)
    estimate = bnn.Estimate.of_divergence(ratios)
    assert abs(estimate.value - 0.05**2 / 2) < 3 * estimate.stderr < 1e-4
    y = torch.rand(5000) * 2 - 1
    estimate = bnn.Estimate.of_divergence(-math.log(2) - dist.Normal(0.0, 0.6).log_prob(y))
    exact = math.log(0.6 * math.sqrt(2 * math.pi) / 2) + 1 / (6 * 0.6**2)
    assert abs(estimate.value - exact) < 3 * estimate.stderr


def test_seeds_share_a_program_and_each_ends_as_it_would_alone(monkeypatch):
    problem, widths, run = linear_problem(), set(), compiled_engine.advance_together
    monkeypatch.setattr(
        "pyro_bnn.inference.together.advance_together", lambda *a: widths.add(len(a[0])) or run(*a)
    )

    def plan(seed, poisoned=False):
        x, y = problem.data(200, seed=seed)
        y[0] = 1e30 if poisoned else y[0]
        guide, steps = bnn.guides.MeanField(problem.model), 100 + 200 * seed
        return plan_fit(problem.model, guide, x, y, batch_size=2, steps=steps, seed=seed)

    *together, failed = run_together([plan(0), plan(1), plan(2), plan(3, poisoned=True)])
    assert max(widths) >= 3
    assert isinstance(failed, bnn.FitError)
    for seed, fit in enumerate(together):
        assert fit.diagnostics.steps == 100 + 200 * seed
        torch.testing.assert_close(fit.params, plan(seed).run(None, False).params)


def test_a_failed_fit_leaves_a_blank_with_its_reason():
    problem = linear_problem()
    methods = {
        "wild": Method(bnn.guides.MeanField, steps=20, lr=1e6, engine="eager"),
        "short": Method("nuts", draws=10, warmup=5),
    }
    result = sweep(problem, methods, sizes=[40], seeds=1, test_rows=10)
    assert result.table["generalisation_error"].isna().all()
    assert not result.table["converged"].any()
    assert "not finite" in str(result)
    assert len(result.plot()) == 2


def test_a_problem_without_a_truth_still_has_its_table():
    problem = linear_problem()
    result = sweep(Problem(problem.model, problem.simulate, name="line"), EAGER, **SMALL)
    assert set(result.table["problem"]) == {"line"}
    assert result.table[["free_energy", "test_log_density"]].notna().all(axis=None)
    assert "true_log_prob" in str(result)


def test_an_interrupted_sweep_resumes(tmp_path, runs, monkeypatch):
    whole, run = figures(sweep(linear_problem(), EAGER, **SMALL)), Batch.run

    def interrupted(batch):
        if batch.size == 60:
            raise KeyboardInterrupt
        return run(batch)

    with monkeypatch.context() as patch:
        patch.setattr(Batch, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            sweep(linear_problem(), EAGER, folder=tmp_path, **SMALL)
    runs.clear()
    resumed = sweep(linear_problem(), EAGER, folder=tmp_path, **SMALL)
    pd.testing.assert_frame_equal(figures(resumed), whole, check_exact=True)
    assert runs == [(60, (0, 1))]
    runs.clear()
    sweep(
        linear_problem(), {"renamed": EAGER["mean-field"]}, folder=tmp_path, **SMALL | {"seeds": 3}
    )
    assert runs == [(30, (2,)), (60, (2,))]
    runs.clear()
    next((tmp_path / "cells").iterdir()).write_text('{"free_en')
    sweep(linear_problem(), EAGER, folder=tmp_path, **SMALL | {"seeds": 3})
    assert len(runs) == 1


def test_no_edit_meets_a_stale_cell(tmp_path, runs):
    plain, setting = linear_problem(), tmp_path / "scale.txt"

    def from_file(x, y=None):
        linear_problem(float(setting.read_text())).model(x, y)

    def is_run(problem=plain, methods=EAGER, **options):
        runs.clear()
        sweep(problem, methods, folder=tmp_path, sizes=[20], seeds=1, **{"test_rows": 9} | options)
        return bool(runs)

    assert is_run()
    assert not is_run(linear_problem())
    assert is_run(linear_problem(prior=1.001))
    assert is_run(Problem(plain.model, lambda n: tuple(2 * t for t in plain.simulate(n))))
    assert is_run(Problem(plain.model, plain.simulate, true_log_prob=lambda x, y: y))
    assert is_run(test_rows=10)
    assert is_run(methods={"m": Method(bnn.guides.MeanField, steps=4, engine="eager")})
    wide = partial(bnn.guides.MeanField, init_scale=0.3)
    assert is_run(methods={"m": Method(wide, steps=3, engine="eager")})
    for scale in ("1", "2"):
        setting.write_text(scale)
        assert is_run(Problem(from_file, plain.simulate))


def test_a_worker_runs_the_code_that_was_sent_and_not_its_own_import(tmp_path, monkeypatch):
    source = "import torch\ndef simulate(n):\n    return torch.full((n, 2), 1.0), torch.zeros(n)\n"
    (tmp_path / "users_module.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    problem = replace(linear_problem(), simulate=importlib.import_module("users_module").simulate)
    task = _Task(Batch(problem, EAGER["mean-field"], 20, (0,), 5))
    sent = pickle.dumps(task)
    sys.modules.pop("users_module")
    (tmp_path / "users_module.py").write_text(source.replace("1.0", "100.0"))
    assert pickle.loads(sent)()[0]["free_energy"] == task()[0]["free_energy"]


def test_threads_give_the_serial_result(serial):
    with ThreadPoolExecutor(2) as pool:
        result = sweep(linear_problem(), QUICK, executor=pool, **SMALL)
    pd.testing.assert_frame_equal(figures(result), serial, check_exact=True)


def test_ctrl_c_stops_the_threads_of_a_sweep(monkeypatch):
    accept, steps = Fit.accept, []

    def interrupting(fit, terms):
        accept(fit, terms)
        steps.append(fit.step)
        if len(steps) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert len(steps) < 300, "the sweep went on"

    monkeypatch.setattr(Fit, "accept", interrupting)
    endless = {"mean-field": Method(bnn.guides.MeanField, steps=10**7, engine="eager")}
    with pytest.raises(KeyboardInterrupt), ThreadPoolExecutor(2) as pool:
        sweep(linear_problem(), endless, executor=pool, **SMALL)
    assert len(steps) < 10


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_pool_gives_the_serial_result(serial):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        result = sweep(linear_problem(), QUICK, executor=pool, **SMALL | {"sizes": [30]})
    pd.testing.assert_frame_equal(figures(result), serial[:2], check_exact=True)


def test_dask_gives_the_serial_result_though_a_worker_is_killed(serial, tmp_path):
    options = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        pids, killed = client.run(os.getpid), []

        def kill_a_busy_worker():
            for _ in range(600):
                if busy := [address for address, tasks in client.processing().items() if tasks]:
                    os.kill(pids[busy[0]], signal.SIGKILL)
                    killed.append(busy[0])
                    return
                time.sleep(0.1)

        killer = threading.Thread(target=kill_a_busy_worker)
        killer.start()
        executor = client.get_executor()
        result = sweep(linear_problem(), QUICK, executor=executor, folder=tmp_path, **SMALL)
        killer.join()
        assert killed[0] not in client.nthreads()
    pd.testing.assert_frame_equal(figures(result), serial, check_exact=True)
    assert len(list((tmp_path / "cells").iterdir())) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"problem": linear_problem().model}, "must be a Problem"),
        ({"methods": [bnn.guides.MeanField]}, "must be a dict"),
        ({"methods": {"m": "hmc"}}, "'hmc'"),
        ({"methods": {"m": bnn.guides.MeanField(linear_problem().model)}}, "a new guide"),
        ({"methods": {"m": Method(bnn.guides.MeanField, lr=-1)}}, "cannot fit 'm'"),
        ({"problem": replace(linear_problem(), simulate=from_numpy)}, "torch's generator"),
        (
            {"problem": replace(linear_problem(), true_log_prob=lambda x, y: x)},
            "one value for each",
        ),
        ({"sizes": [10, 10]}, "none twice"),
        ({"sizes": 10}, "must be a list"),
        ({"seeds": 0}, "at least 1"),
        ({"executor": 2}, "concurrent.futures.Executor"),
    ],
)
def test_bad_arguments_are_refused_before_any_fit(change, message, runs):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(**{"problem": linear_problem(), "methods": EAGER} | SMALL | change)
    assert not runs


def test_a_misspelt_option_is_named():
    with pytest.raises(TypeError, match="no option 'step'"):
        Method(bnn.guides.MeanField, step=3)
