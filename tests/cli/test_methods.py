"""The methods that the command chooses and how it fits them, on tables whose truth is known."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cases import quick_fit

from pyro_bnn.cli import methods
from pyro_bnn.cli.comparing import run_comparison
from pyro_bnn.cli.jobs import TableJob
from pyro_bnn.cli.network import Units
from pyro_bnn.cli.options import Settings
from pyro_bnn.cli.table_methods import TablePlan
from pyro_bnn.posterior.diagnostics import Diagnostics


def plan(x, y, hidden=50, classes=None, **settings):
    return TablePlan(TableJob.of((x, y), (x, y), classes, hidden, 0), Settings(**settings))


def test_the_recommended_fit_finds_noise_that_varies():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (2500, 4))
    mean, noise = 50 + 10 * np.sin(3 * x[:, 0]) * x[:, 1], np.exp(1.5 * x[:, 2] - 0.5)
    y = mean + noise * rng.normal(size=len(x))
    chosen = plan(x[:500], y[:500], steps=1500)
    assert chosen.default_methods() == ["mean-field", "per-unit", "laplace", "collapsed", "nuts"]
    prediction = chosen.fit(chosen.recommended).predict(x[500:], seed=0)
    low, high = (end.numpy().ravel() for end in prediction.interval(0.9))
    covered = (low < y[500:]) & (y[500:] < high)
    for half in (x[500:, 2] < 0, x[500:, 2] > 0):
        assert 0.85 < covered[half].mean() < 0.98
    one_level = -0.5 * np.log(2 * np.pi * np.e * np.mean(noise**2))  # Even with the true mean.
    assert prediction.log_prob(y[500:]).mean() > one_level + 0.25


@pytest.mark.parametrize("method", ["laplace", "dropout"])
def test_point_weights_do_not_fit_pure_noise(method):
    x, y = np.split(np.random.default_rng(0).normal(size=(1100, 11)), [10], 1)
    fit = plan(x[:100], y[:100, 0]).fit(method)
    assert fit.log_prob(x[100:], y[100:, 0], seed=0).mean() > -1.42 - 0.3


@pytest.mark.parametrize(
    ("shift", "unit", "dtype"),
    [(5, 100, torch.float32), (1e9, 1, torch.float64), (0, 1e-30, torch.float64)],
)
def test_precision_follows_the_digits_that_a_column_needs(shift, unit, dtype):
    x = np.random.default_rng(0).normal(size=(20, 2))
    odd = shift + unit * x
    assert Units.of(odd, x[:, 0], None).dtype is dtype
    assert Units.of(x, odd[:, 0], None).dtype is dtype


def test_classes_and_very_many_rows_have_their_own_recommendation():
    x = np.random.default_rng(0).normal(size=(60_000, 2))
    assert plan(x[:50], (x[:50, 0] > 0).astype(int), 3, classes=2).recommended == "laplace"
    assert plan(x, x[:, 0]).recommended == plan(x[:50], x[:50, 0], 600).recommended == "per-unit"


def test_a_wide_table_finds_its_few_inputs():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(700, 100))
    y = 2 * x[:, 0] - x[:, 1] + 0.3 * rng.normal(size=700)
    fit = plan(x[:200], y[:200], steps=1000).fit("collapsed")
    mean = fit.predict(x[200:], draws=100, seed=0).mean
    assert np.std(mean.numpy().ravel() - y[200:]) < 0.5  # Least squares gives 0.43.


def test_guides_share_one_collapsed_start(monkeypatch):
    fits = []

    def svi(model, guide, *rows, steps, init=None, **options):
        fits.append(SimpleNamespace(guide=type(guide).__name__, steps=steps, init=init))
        return fits[-1]

    monkeypatch.setattr(methods, "svi", svi)
    x = np.random.default_rng(0).normal(size=(20, 2))
    chosen = plan(x, x[:, 0], 2, steps=7)
    for method in ("mean-field", "per-unit", "collapsed"):
        chosen.fit(method)
    assert [(fit.guide, fit.steps, fit.init) for fit in fits] == [
        ("Collapsed", 500, None),
        ("MeanField", 7, fits[0]),
        ("PerUnit", 7, fits[0]),
        ("Collapsed", 7, None),
    ]


@pytest.mark.parametrize(
    ("method", "facts", "options"),
    [
        ("nuts", {"converged": False, "divergences": 9}, ["--draws 300", "--target-accept"]),
        ("nuts", {"converged": False, "divergences": 0}, ["--draws 300"]),
        ("per-unit", {"converged": False}, ["--steps 600"]),
        ("per-unit", {"converged": None}, []),
    ],
)
def test_advice_names_options_of_the_command(method, facts, options):
    fit = SimpleNamespace(diagnostics=Diagnostics(method=method, steps=300, **facts))
    assert re.findall(r"--[\w-]+(?: \d+)?", " ".join(methods.advice(method, fit))) == options


def test_ctrl_c_keeps_the_fits_that_are_finished(monkeypatch):
    def fit(self, method, checkpoint):
        if method == "nuts":
            raise KeyboardInterrupt
        return quick_fit(self.job.model, *self.job.train)

    monkeypatch.setattr(TablePlan, "fit", fit)
    x = np.random.default_rng(0).normal(size=(20, 2))
    chosen = ["mean-field", "nuts", "tilted"]
    comparison, notes, stopped = run_comparison(plan(x, x[:, 0], 2), chosen, None, None)
    assert (list(comparison.table.index), stopped) == (["mean-field"], True)
    assert "Ctrl-C stopped nuts" in notes[-1]
