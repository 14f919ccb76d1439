"""Each shortcut gives what the long way does."""

import pytest
import torch
from cases import mlp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import pyro_bnn as bnn
from pyro_bnn.posterior.vectorise import map_draws


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(2, 5), st.integers(5, 9), st.sampled_from([None, 1, 2]), st.booleans())
def test_pooling_over_draws_is_torchs(size, height, stride, ceil_mode):
    pool, x = nn.MaxPool2d(size, stride, ceil_mode=ceil_mode), torch.randn(3, 2, 2, height, 7)
    x[0, 0, 0, 1, 0] = torch.nan
    found = map_draws(lambda draw: {"y": pool(draw["x"])}, {"x": x}, 3)["y"]
    expected = torch.stack([pool(each) for each in x])
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def fit():
    model, x = bnn.BNN(mlp(2, 5, 1), bnn.likelihoods.Gaussian()), torch.randn(40, 2)
    return bnn.svi(model, bnn.guides.MeanField(model), x, x[:, 0], steps=1, engine="eager", seed=0)


def test_a_remembered_description_serves_other_rows(fit):
    first, second = torch.randn(2, 20, 2)
    fit.predict(first, draws=4, seed=0)
    expected = torch.stack([function(second) for function in fit.functions(4, seed=0)]).mean(0)
    torch.testing.assert_close(fit.predict(second, draws=4, seed=0).mean, expected)


def test_the_free_energy_in_blocks_is_that_of_all_rows(fit, monkeypatch):
    whole = fit.free_energy_terms(draws=6, seed=0)
    monkeypatch.setattr("pyro_bnn.model.description.BLOCK_ELEMENTS", 60)
    torch.testing.assert_close(fit.free_energy_terms(draws=6, seed=0), whole, rtol=1e-5, atol=0)
