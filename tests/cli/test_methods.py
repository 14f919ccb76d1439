"""The command's defaults, on tables whose truth is known."""

import numpy as np
import pytest
import torch

from pyro_bnn.cli.jobs import Job
from pyro_bnn.cli.methods import Plan
from pyro_bnn.cli.network import table_model


def plan(x, y, hidden=50, classes=None):
    model, point = (table_model(x, y, classes, hidden, 0, point=p) for p in (False, True))
    return Plan.of(Job(model, (x, y), (x, y), point_model=point, has_classes=bool(classes)))


def test_the_recommended_fit_finds_noise_that_varies():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (2500, 4))
    mean, noise = 50 + 10 * np.sin(3 * x[:, 0]) * x[:, 1], np.exp(1.5 * x[:, 2] - 0.5)
    y = mean + noise * rng.normal(size=len(x))
    chosen = plan(x[:500], y[:500])
    assert chosen.default_methods() == ["mean-field", "per-unit", "laplace", "collapsed", "nuts"]
    prediction = chosen.fit(chosen.recommended, None, 0).predict(x[500:], seed=0)
    low, high = (end.numpy().ravel() for end in prediction.interval(0.9))
    covered = (low < y[500:]) & (y[500:] < high)
    for half in (x[500:, 2] < 0, x[500:, 2] > 0):
        assert 0.85 < covered[half].mean() < 0.98
    one_level = -0.5 * np.log(2 * np.pi * np.e * np.mean(noise**2))  # Even with the true mean.
    assert prediction.log_prob(y[500:]).mean() > one_level + 0.25


@pytest.mark.parametrize("method", ["laplace", "dropout"])
def test_point_weights_do_not_fit_pure_noise(method):
    x, y = np.split(np.random.default_rng(0).normal(size=(1100, 11)), [10], 1)
    fit = plan(x[:100], y[:100, 0]).fit(method, None, 0)
    assert fit.log_prob(x[100:], y[100:, 0], seed=0).mean() > -1.42 - 0.3


@pytest.mark.parametrize(
    ("shift", "unit", "dtype"),
    [(5, 100, torch.float32), (1e9, 1, torch.float64), (0, 1e-30, torch.float64)],
)
def test_precision_follows_the_digits_that_a_column_needs(shift, unit, dtype):
    x = np.random.default_rng(0).normal(size=(20, 2))
    odd = shift + unit * x
    assert table_model(odd, x[:, 0], None, 3, 0).dtype is dtype
    assert table_model(x, odd[:, 0], None, 3, 0).dtype is dtype


def test_classes_and_very_many_rows_have_their_own_recommendation():
    x = np.random.default_rng(0).normal(size=(60_000, 2))
    assert plan(x[:50], (x[:50, 0] > 0).astype(int), 3, classes=2).recommended == "laplace"
    assert plan(x, x[:, 0], 3).recommended == "per-unit"
