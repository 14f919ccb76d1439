import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_bnn as bnn
from pyro_bnn import singular
from pyro_bnn.singular import local_learning_coefficient


def least_squares(x, noise):
    y = x @ torch.randn(x.shape[1], 1) + noise * torch.randn(len(x), 1)
    net = nn.Linear(x.shape[1], 1, bias=False)
    net.weight.data = torch.linalg.lstsq(x.double(), y.double()).solution.float().T.contiguous()
    return net, y


def test_a_strong_tether_matches_the_closed_form_whatever_the_prior():
    x = torch.randn(1000, 10)
    net, y = least_squares(x, 1.0)
    model = bnn.BNN(net, bnn.likelihoods.Gaussian(1.0), prior=bnn.priors.Normal(0.01))
    curvatures = torch.linalg.eigvalsh(x.T @ x) / math.log(1000)
    estimate = local_learning_coefficient(model, x, y, tether=100.0, seed=0)
    assert estimate.stderr < 0.15
    expected = float((curvatures / (curvatures + 100)).sum() / 2)
    assert estimate.value == pytest.approx(expected, abs=4 * estimate.stderr)


def test_inputs_of_any_scale_and_unknown_noise_give_half_the_parameters():
    x = torch.randn(2000, 9) * torch.logspace(-1, 2, 9)
    net, y = least_squares(x, 0.1)
    estimate = local_learning_coefficient(bnn.BNN(net, bnn.likelihoods.Gaussian()), x, y, seed=0)
    assert estimate.value == pytest.approx(5, rel=0.1)


def test_a_loader_stands_for_the_rows():
    x = torch.randn(200, 10)
    net, y = least_squares(x, 0.5)
    loader = DataLoader(TensorDataset(x, y), batch_size=50, shuffle=True)
    model = bnn.BNN(net, bnn.likelihoods.Gaussian(0.5))
    estimate = local_learning_coefficient(model, loader, steps=10_000, seed=0)
    assert estimate.value == pytest.approx(5, rel=0.2)


def test_reduced_rank_at_its_best_fit():
    problem = singular.reduced_rank(
        6, inputs=6, rank=3, truth="random", input_scale=3.0, factor_scale=0.2, noise=0.1
    )
    x, y = problem.data(500, seed=0)
    u, s, v = torch.linalg.svd(torch.linalg.lstsq(x, y).solution)
    root = s.sqrt() * (torch.arange(6) < 3)
    weights = {"b": u * root, "a": root[:, None] * v}
    estimate = local_learning_coefficient(problem.model, x, y, weights=weights, seed=0)
    assert estimate.value == pytest.approx(17, rel=0.1)


def test_the_singular_point_of_two_weights_matches_a_grid():
    problem = singular.two_weight()
    x, y = problem.data(2000, seed=0)
    grid = torch.linspace(-5, 5, 1001)
    t = torch.tanh(x * grid)
    excess = (t.square().sum(0) * grid[:, None] ** 2 / 2 - y.T @ t * grid[:, None]) / math.log(2000)
    mass = (-excess - (grid**2 + grid[:, None] ** 2) / 2).flatten().softmax(0)
    weights = {"a": 0.0, "b": 0.0}
    estimate = local_learning_coefficient(problem.model, x, y, weights=weights, seed=0)
    assert estimate.stderr < 0.05
    assert estimate.value == pytest.approx(float(mass @ excess.flatten()), abs=4 * estimate.stderr)


def test_an_untrained_network_gives_no_estimate():
    x = torch.randn(200, 3)
    model = bnn.BNN(nn.Linear(3, 1), bnn.likelihoods.Gaussian(0.5))
    with pytest.raises(RuntimeError, match="no minimum"):
        local_learning_coefficient(model, x, 3 * x[:, :1], seed=0)


def test_a_chain_that_has_not_settled_gives_no_estimate():
    x = torch.randn(20_000, 10)
    net, y = least_squares(x, 1.0)
    model = bnn.BNN(net, bnn.likelihoods.Gaussian(1.0))
    with pytest.raises(RuntimeError, match="has not settled"):
        local_learning_coefficient(model, x, y, batch_size=4, steps=10_000, seed=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "'b' has no trained value"),
        ({"weights": {"a": 0.0, "c": 0.0}}, "no site 'c'"),
        ({"weights": {"a": 0.0, "b": [0.0, 1.0]}}, r"'b' must have shape \(1, 1\)"),
        ({"weights": {"a": 0.0, "b": math.nan}}, "'b' are not finite"),
        ({"tether": 0.0}, "tether must be positive"),
        ({"steps": 100}, "steps must be a whole number of at least"),
    ],
)
def test_bad_options_are_refused(options, message):
    problem = singular.two_weight()
    with pytest.raises(ValueError, match=message):
        local_learning_coefficient(problem.model, *problem.data(20, seed=0), **options)
