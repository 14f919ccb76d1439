import itertools
import math

import numpy as np
import pyro
import pytest
import torch

from pyro_bnn import singular
from pyro_bnn.singular.thresholds import reduced_rank_threshold

SIX = {"inputs": 6, "outputs": 6, "rank": 3, "truth": "random"}


def trace(model, *data):
    return pyro.poutine.trace(model).get_trace(*data).nodes


@pytest.mark.parametrize(
    ("problem", "rlct", "multiplicity"),
    [
        (singular.tanh(15, truth="zero"), 1.9286, 1),
        (singular.tanh(280, truth="zero"), 8.3636, 1),
        (singular.tanh(4, truth="zero"), 1.0, 2),
        (singular.two_weight(), 0.5, 2),
        (singular.two_weight(a=2.0), 0.5, 2),
        (singular.two_weight(a=1.0, b=2.0), 1.0, 1),
        (singular.reduced_rank(2), 5, 1),
        (singular.reduced_rank(7), 35, 1),
        (singular.reduced_rank(16), 152, 1),
        (singular.reduced_rank(3, **SIX), 13.5, 1),
        (singular.reduced_rank(4, **SIX), 15, 2),
        (singular.reduced_rank(5, **SIX), 16, 1),
        (singular.reduced_rank(6, **SIX), 17, 2),
        (singular.reduced_rank(1, inputs=1, rank=0), 0.5, 2),
        (singular.tanh(), None, None),
        (singular.deep_linear(), None, None),
        (singular.relu(), None, None),
    ],
)
def test_published_thresholds(problem, rlct, multiplicity):
    assert (problem.rlct, problem.multiplicity) == (pytest.approx(rlct, abs=1e-4), multiplicity)


def test_the_reduced_rank_threshold_is_half_the_least_codimension():
    # Aoyagi and Watanabe's minimum over the strata, before it is solved case by case.
    for m, h, n in itertools.product(range(1, 8), repeat=3):
        for r in range(min(m, h, n) + 1):
            halves = [
                ((n + m) * r - r**2 + s * (n - r) + (m - r - s) * (h - r - s)) / 2
                for s in range(min(m, h) - r + 1)
            ]
            assert reduced_rank_threshold(m, h, n, r) == (min(halves), halves.count(min(halves)))


@pytest.mark.parametrize("name", singular.PROBLEMS)
def test_data_follow_the_true_density(name):
    problem = singular.PROBLEMS[name]()
    x, y = problem.data(4000, seed=0)
    entropy = y.shape[1] * (1 + math.log(2 * math.pi)) / 2
    assert float(problem.true_log_prob(x, y).mean()) == pytest.approx(-entropy, abs=0.06)
    assert trace(problem.model, x)["y"]["value"].shape == y.shape


@pytest.mark.parametrize(
    ("make", "activation", "shapes"),
    [
        (lambda **k: singular.tanh(4, **k), np.tanh, {"b": (1, 4), "a": (4, 1)}),
        (lambda **k: singular.relu(7, **k), lambda h: h.clip(0), {"b": (13, 7), "a": (7, 1)}),
        (lambda **k: singular.reduced_rank(2, **k), np.array, {"b": (5, 2), "a": (2, 2)}),
        (
            lambda **k: singular.deep_linear([2, 3], **k),
            np.array,
            {"b1": (5, 2), "b2": (2, 3), "a": (3, 3)},
        ),
    ],
)
def test_the_model_holds_a_given_truth(make, activation, shapes):
    generator = np.random.default_rng(0)
    weights = {name: generator.normal(size=shape) for name, shape in shapes.items()}
    problem = make(truth=list(weights.values()))
    x, y = problem.data(20, seed=0)
    *hidden, last = weights.values()
    features = x.numpy()
    for weight in hidden:
        features = activation(features @ weight)
    expected = -((y.numpy() - features @ last) ** 2 + math.log(2 * math.pi)).sum(1) / 2
    values = {name: torch.tensor(weight).float() for name, weight in weights.items()}
    sites = trace(pyro.condition(problem.model, values), x, y)
    assert [name for name in sites if name in shapes] == list(shapes)
    np.testing.assert_allclose(sites["y"]["fn"].log_prob(y), expected, rtol=1e-4)
    np.testing.assert_allclose(problem.true_log_prob(x.numpy(), y.numpy()), expected, rtol=1e-4)


def test_the_linear_truth_and_its_scales():
    problem = singular.reduced_rank(2, input_scale=3.0, factor_scale=0.5, noise=0.1)
    x, y = problem.data(5000, seed=0)
    product = 0.25 * torch.cat([torch.eye(2), torch.ones(3, 2)])
    assert float(x.std()) == pytest.approx(3, rel=0.03)
    assert float((y - x @ product).std()) == pytest.approx(0.1, rel=0.03)


def test_given_matrices_set_the_rank():
    problem = singular.reduced_rank(2, truth=(torch.ones(5, 2), torch.eye(2)))
    assert problem.rlct == singular.reduced_rank(2, rank=1).rlct != singular.reduced_rank(2).rlct


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: singular.tanh(0), "hidden must be a whole number"),
        (lambda: singular.tanh(truth="one"), "truth must be 'random', 'zero' or"),
        (lambda: singular.relu(truth=[torch.ones(13, 3)]), r"shapes \[\(13, 3\), \(3, 1\)\]"),
        (lambda: singular.two_weight(a=math.nan), "must be finite"),
        (lambda: singular.reduced_rank(2, rank=3), "rank can be at most 2"),
        (lambda: singular.reduced_rank(noise=0), "noise must be positive"),
        (lambda: singular.deep_linear(3), "hidden must list"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
