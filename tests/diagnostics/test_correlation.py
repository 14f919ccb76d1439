"""Correlations within and across layers, against known covariances."""

import weakref

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import mlp, regression
from matplotlib.text import Text

import pyro_bnn as bnn

LOADINGS = {"a.weight": 0.8, "a.bias": 0.8, "$b$": -0.5, "c": 0.0}


def one_factor(x=None, y=None):
    """Two weights correlate by the product of their loadings."""
    factor = pyro.sample("factor", dist.Normal(0.0, 1.0), infer={"is_auxiliary": True})
    for name, loading in LOADINGS.items():
        normal = dist.Normal(3 + loading * factor, (1 - loading**2) ** 0.5)
        pyro.sample(name, normal.expand([10, 20]).to_event(2))


def test_a_known_factor_is_recovered_and_noise_is_taken_out(tmp_path):
    posterior = bnn.from_guide(one_factor, one_factor)
    found = bnn.correlations(posterior, draws=2000, seed=0)
    loadings = found.weights["site"].map(LOADINGS).to_numpy()
    exact = np.outer(loadings, loadings) + np.diag(1 - loadings**2)
    assert found.matrix == pytest.approx(exact, abs=0.11)
    assert (len(found.within), len(found.across)) == (3 * 64 * 63 // 2, 3 * 64 * 64)
    assert list(found.by_layer) == ["a", "$b$", "c"]
    assert found.by_layer.to_numpy() == pytest.approx(np.outer(*[[0.8, 0.5, 0]] * 2), abs=0.03)
    few = bnn.correlations(posterior, sites=["c"], draws=30, seed=0)
    assert few.within.std() == pytest.approx(few.noise, rel=0.1)
    assert few.by_layer.loc["c", "c"] < few.noise / 3
    figure = bnn.plots.correlation({"$x": found})
    figure.savefig(tmp_path / "plot.png", dpi=30)
    assert figure.axes[0].images[0].get_array()[0, 1:].data == pytest.approx(found.matrix[0, 1:])
    assert r"\$b\$" in [text.get_text() for text in figure.findobj(Text)]


def test_the_chosen_weights_are_named_and_the_same_in_each_posterior():
    model = regression(mlp(2, 30, 1))
    prior = bnn.prior(model, torch.randn(4, 2))
    draws = prior.sample(20, seed=0)
    draws["0.bias"].zero_()
    found = bnn.correlations(bnn.from_draws(model, draws), per_layer=12, draws=60, seed=1)
    assert found.weights.equals(bnn.correlations(prior, per_layer=12, draws=5, seed=1).weights)
    columns = [draws[site].flatten(1)[:, index] for _, site, index in found.weights.to_numpy()]
    np.testing.assert_allclose(found.matrix, torch.stack(columns).corrcoef(), atol=1e-5)
    assert found.draws == 20
    assert np.isnan(found.matrix).any()
    assert np.isfinite(found.by_layer.to_numpy()).all()


def test_one_chunk_of_full_draws_is_held_at_a_time(monkeypatch):
    monkeypatch.setattr("pyro_bnn.posterior.drawing.BLOCK_ELEMENTS", 800)
    posterior, made, held = bnn.from_guide(one_factor, one_factor), [], []
    chunks = posterior._chunks

    def watched(count, seed):
        for chunk in chunks(count, seed):
            made.append(weakref.ref(chunk["c"]))
            held.append(sum(each() is not None for each in made))
            yield chunk

    monkeypatch.setattr(posterior, "_chunks", watched)
    bnn.correlations(posterior, draws=12, seed=0)
    assert held == [1] * 12


def test_what_has_no_correlations_is_refused():
    model = regression()
    prior = bnn.prior(model, torch.randn(4, 2))
    with pytest.raises(ValueError, match="the same in every draw"):
        bnn.correlations(bnn.from_guide(model, bnn.guides.Dropout(model, p=0.1)))
    with pytest.raises(ValueError, match="4 distinct draws, but there are 2"):
        bnn.correlations(bnn.from_draws(model, prior.sample(2)), draws=50)
    with pytest.raises(ValueError, match="sites names 'weight'"):
        bnn.plots.correlation(prior, sites="weight")
    with pytest.raises(TypeError, match="must be a Posterior"):
        bnn.plots.correlation(model)
