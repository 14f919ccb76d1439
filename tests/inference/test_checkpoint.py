import os
import signal
import subprocess
import sys

import numpy as np
import optax
import pandas as pd
import pyro
import pytest
import torch
from cases import ROOT, Linear, mlp, quick_fit, regression
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_bnn as bnn
from pyro_bnn import guides, storage
from pyro_bnn.inference import checkpoint
from pyro_bnn.inference.batches import make_batches
from pyro_bnn.inference.checkpoint import Checkpoint, Interrupted
from pyro_bnn.inference.fit import Fit
from pyro_bnn.model.dataset import load_dataset
from pyro_bnn.model.parameters import Parameters

with torch.random.fork_rng():
    torch.manual_seed(0)
    CASE = Linear.simulate(rows=30)
ROWS = TensorDataset(CASE.x, CASE.y)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.checkpoint"


def fit(**options):
    options = {"model": CASE.model, "x": CASE.x, "y": CASE.y, "steps": 12} | options
    return quick_fit(**options)


def assert_same(a, b):
    torch.testing.assert_close(a.params, b.params, rtol=0, atol=0)
    pd.testing.assert_frame_equal(a.history, b.history, check_exact=True)
    for name in ("engine", "engine_reason", "steps", "converged"):
        assert getattr(a.diagnostics, name) == getattr(b.diagnostics, name)


def with_breaks(call, calls, presses=1):
    """Press Ctrl-C in the middle of every `calls`-th call of the engine, and resume each time."""
    accept, count, errors = Fit.accept, iter(range(1, 10**6)), []

    def interrupting(self, terms):
        if next(count) % calls == 0:
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
        accept(self, terms)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Fit, "accept", interrupting)
        while True:
            try:
                return call(), errors
            except Interrupted as error:
                errors.append(error)


class Tempered(guides.MeanField):
    tempering = 2000


def loading(**options):
    return {"x": DataLoader(ROWS, 8, shuffle=True, **options), "y": None}


def of_many_shapes():
    sizes = [3, 3, 5, 5, 6, 8]
    batches = [*zip(CASE.x.split(sizes), CASE.y.split(sizes), strict=True)]
    return {"x": DataLoader(batches, None), "y": None, "engine": "auto"}


NOISY = optax.chain(optax.add_noise(0.1, 0.5, key=0), optax.adam(optax.linear_schedule(0.1, 0, 9)))
RUNS = {
    "minibatches": lambda: {"batch_size": 7},
    "loader": lambda: loading(generator=torch.Generator().manual_seed(1)),
    "validation": lambda: {"validation": (CASE.x, -CASE.y)},
    "torch": lambda: {"optimizer": torch.optim.RMSprop, "lr": 0.1},
    "pyro": lambda: {"optimizer": pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.9})},
    "pyro's loss": lambda: {"loss": pyro.infer.Trace_ELBO()},
    "optax": lambda: {"optimizer": NOISY},
    "compiled optax": lambda: {"optimizer": NOISY, "engine": "compiled"},
    "compiled loader, then eager": of_many_shapes,
}


@pytest.mark.parametrize("name", RUNS)
def test_an_interrupted_fit_resumes_to_the_unbroken_result(name, path):
    resumed, errors = with_breaks(lambda: fit(checkpoint=path, **RUNS[name]()), 3)
    assert len(errors) >= 3
    assert_same(resumed, fit(**RUNS[name]()))


def test_the_stopping_rule_and_tempering_resume_under_the_saved_seed(path):
    def call(**options):
        guide = Tempered(CASE.model)
        return fit(guide=guide, steps=None, batch_size=7, engine="compiled", **options)

    torch.manual_seed(5)
    resumed, errors = with_breaks(lambda: call(seed=None, checkpoint=path), 10)
    torch.manual_seed(5)
    assert_same(resumed, call(seed=None))
    assert resumed.diagnostics.converged
    assert errors[0].posterior.diagnostics.steps < Tempered.tempering
    assert errors[-1].posterior.diagnostics.steps > resumed.diagnostics.steps / 2


KILLED = """
import os, signal, sys
sys.path.insert(0, "tests/inference")
from test_checkpoint import checkpoint, fit
checkpoint.SECONDS_BETWEEN_WRITES = checkpoint._WORK_PER_WRITE = 0
replace, left = os.replace, [0] * 5
os.replace = lambda *a: replace(*a) or left.pop() if left else os.kill(os.getpid(), signal.SIGKILL)
fit(checkpoint=sys.argv[1], steps=500, batch_size=7, engine="compiled")
"""


def test_a_process_killed_during_a_save_resumes_in_another(path):
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    killed = subprocess.run([sys.executable, "-c", KILLED, path], cwd=ROOT, env=env, timeout=300)
    assert killed.returncode == -signal.SIGKILL
    options, seen = {"steps": 500, "batch_size": 7, "engine": "compiled"}, []
    assert_same(fit(checkpoint=path, callback=seen.append, **options), fit(**options))
    assert 20 < seen[0].step < 500


def test_batch_statistics_resume(path):
    def call(**options):
        norm = nn.BatchNorm1d(3)

        def model(x, y=None):
            CASE.model(pyro.module("norm", norm)(x), y)

        return fit(model=model, **options)

    resumed, whole = with_breaks(lambda: call(checkpoint=path), 5)[0], call()
    assert_same(resumed, whole)
    ours, theirs = ([own for _, own in each.parameters.buffers] for each in (resumed, whole))
    assert len(ours) == 3
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in guides.__all__ if name != "Guide"])
def test_each_guide_resumes_on_a_network_with_other_starting_weights(name, path):
    def call(**options):
        model = regression(mlp(3, 2, 1))
        own = {"Dropout": {"p": 0.2}, "Flow": {"couplings": 4, "width": 2}}.get(name, {})
        return fit(model=model, guide=getattr(guides, name)(model, **own), steps=3, **options)

    torch.manual_seed(1)
    resumed = with_breaks(lambda: call(checkpoint=path), 2)[0]
    torch.manual_seed(1)
    whole = call()
    assert_same(resumed, whole)
    torch.testing.assert_close(resumed.sample(2, seed=0), whole.sample(2, seed=0), rtol=0, atol=0)


@pytest.mark.parametrize("engine", ["eager", "compiled"])
def test_ctrl_c_keeps_the_work_so_far(engine):
    seen, options = [], {"steps": 25, "batch_size": 7, "engine": engine}

    def interrupt(progress):
        seen.append(progress)
        if progress.step == 6:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt, match="after 6 steps") as error:
        fit(callback=interrupt, **options)
    assert error.value.posterior is Interrupted.latest
    assert "NOT CONVERGED: it was interrupted" in repr(Interrupted.latest)
    torch.testing.assert_close(Interrupted.latest.params, seen[-1].posterior.params)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_cuts_into_a_step_and_saves_no_torn_state(path):
    options = {"batch_size": 7, "engine": "compiled", "steps": 4}
    resumed, errors = with_breaks(lambda: fit(checkpoint=path, **options), 4, presses=2)
    assert errors[0].posterior.sample(2)["w"].isfinite().all()
    assert_same(resumed, fit(**options))


def test_ctrl_c_waits_for_a_save(path, monkeypatch):
    replace = os.replace
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda *a: signal.raise_signal(signal.SIGINT) or replace(*a))
        with pytest.raises(Interrupted, match="the same call resumes"):
            fit(checkpoint=path)
    assert os.listdir(path.parent) == [path.name]
    assert_same(fit(checkpoint=path), fit())


def test_a_finished_fit_is_returned_without_a_step(path):
    first = fit(checkpoint=path, callback=lambda progress: progress.step == 5)
    assert_same(fit(checkpoint=path, callback=pytest.fail), first)


def adam(rate):
    return lambda params: torch.optim.Adam(params, lr=rate)


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        ({}, {"seed": 1}, "seed=0, not 1"),
        ({}, {"steps": None}, "steps=12, not None"),
        ({}, {"batch_size": 5}, "batch_size"),
        ({}, {"y": CASE.y + 1e-3}, "its data"),
        ({}, {"model": Linear(CASE.x, CASE.y, 0.501).model}, "its model"),
        ({}, {"guide": guides.FullCovariance(CASE.model)}, "its guide"),
        ({}, {"guide": guides.MeanField(CASE.model, init_scale=0.3)}, "its guide"),
        ({}, {"validation": (CASE.x, CASE.y)}, "its validation"),
        ({}, {"init": CASE.exact_posterior()}, "its init"),
        ({}, {"loss": pyro.infer.Trace_ELBO()}, "its loss"),
        (loading(), loading(drop_last=True), "its DataLoader"),
        ({"optimizer": adam(0.01)}, {"optimizer": adam(0.010001)}, "its optimizer"),
        ({"optimizer": optax.sgd(0.001)}, {"optimizer": optax.sgd(0.002)}, "its optimizer"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused_and_kept(first, second, named, path):
    fit(checkpoint=path, callback=lambda _: True, **first)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"another run.*{named}"):
        fit(checkpoint=path, **second)
    assert path.read_bytes() == before


def test_a_bad_path_or_foreign_file_fails_before_the_model_runs(path):
    def refused(path, error, message):
        with pytest.raises(error, match=message):
            bnn.svi(pytest.fail, pytest.fail, checkpoint=path)

    refused(path / "deeper", FileNotFoundError, "cannot write the checkpoint")
    refused(path.parent, IsADirectoryError, path.parent.name)
    refused(True, TypeError, "path of a file")
    path.write_text("a thesis, of which there is no other copy")
    refused(path, ValueError, "no checkpoint of svi")
    assert path.read_text().startswith("a thesis")
    storage.write(path, "checkpoint of nuts", 1, {}, {})
    refused(path, ValueError, "checkpoint of nuts")


def test_an_optimiser_that_cannot_be_saved_is_refused_at_once(path):
    def optimizer(params):
        return torch.optim.SGD([{"params": params, "hook": print}], lr=1e-3)

    with pytest.raises(TypeError, match=r"cannot hold.*hook"):
        fit(checkpoint=path, optimizer=optimizer, callback=pytest.fail)


def test_a_disk_that_fills_up_does_not_end_the_fit(path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with pytest.warns(RuntimeWarning, match="out of date"):
        result = fit(checkpoint=path, callback=lambda _: monkeypatch.setattr(os, "fsync", full))
    assert_same(result, fit())


def test_a_loader_with_noise_of_its_own_resumes_with_a_warning(path):
    def augment(rows):
        x, y = torch.utils.data.default_collate(rows)
        return x + np.random.default_rng().normal(0, 1e-3), y

    with pytest.warns(RuntimeWarning, match="do not follow svi's seed"):
        resumed, _ = with_breaks(lambda: fit(checkpoint=path, **loading(collate_fn=augment)), 7)
    assert resumed.diagnostics.steps == 12


def test_a_slow_write_is_made_less_often(path, monkeypatch):
    clock = iter([0, 10, 100, 211])
    monkeypatch.setattr(checkpoint, "time", type("Clock", (), {"monotonic": clock.__next__}))
    file = Checkpoint(path, "svi")
    file.claim(0, {})
    file.write(None)
    assert [file.due, file.due] == [False, True]


leaves = st.none() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3)
keys = st.integers() | st.sampled_from(["tensor", "dict", "tuple"])
nests = st.recursive(
    leaves, lambda s: st.lists(s) | st.tuples(s) | st.dictionaries(keys, s), max_leaves=5
)


@given(nests)
def test_any_nest_of_plain_values_is_kept(tmp_path_factory, state):
    path = tmp_path_factory.mktemp("nest") / "file"
    file = Checkpoint(path, "svi")
    file.claim(0, {})
    file.write(state)
    assert Checkpoint(path, "svi").claim(0, {}) == state


@given(st.integers(1, 29), st.lists(st.integers(0, 900), min_size=2, max_size=5))
def test_minibatches_are_whole_epochs_however_the_steps_are_cut(size, cuts):
    dataset = load_dataset(CASE.model, CASE.x, CASE.y, Parameters(), 0)[0]
    whole, cut, resumed = (make_batches(dataset, size, 0) for _ in range(3))
    rows = whole.rows(sum(cuts))
    np.testing.assert_array_equal(np.concatenate([cut.rows(steps) for steps in cuts]), rows)
    resumed.restore(cuts[0], None)
    np.testing.assert_array_equal(resumed.rows(sum(cuts[1:])), rows[cuts[0] :])
    epochs = rows.reshape(-1)[: rows.size // 30 * 30].reshape(-1, 30)
    assert (np.sort(epochs) == np.arange(30)).all()
    assert len(np.unique(epochs, axis=0)) == len(epochs)
