"""Programs and starts that a fit could silently get wrong."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import saved_kinds as kinds
import torch
from saved_kinds import X, Y, line, network
from torch import nn

import pyro_bnn as bnn

MeanField = bnn.guides.MeanField
QUICK = {"steps": 3, "engine": "eager", "seed": 0}


@pytest.mark.parametrize("last", [0.01, 1.0])
def test_a_callback_that_anneals_the_model_is_followed(last):
    weight = [0.01]

    def model(y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(y)), pyro.poutine.scale(scale=weight[0]):
            pyro.sample("y", dist.Normal(w, 0.5), obs=y)

    def anneal(progress):
        weight[0] = last

    fit = bnn.svi(model, MeanField(model), None, Y, steps=600, lr=0.05, callback=anneal, seed=0)
    exact = (1 + last * len(Y) / 0.25) ** -0.5
    assert float(fit.sample(2000, seed=0)["w"].std()) == pytest.approx(exact, rel=0.2)
    assert fit.diagnostics.engine == ("compiled" if last == 0.01 else "eager")


@pytest.mark.parametrize("engine", ["eager", "compiled"])
def test_a_module_with_channels_last_is_trained_like_any_other(engine):
    def fitted(layout):
        torch.manual_seed(0)
        layer, x = nn.Conv2d(2, 2, 2).to(memory_format=layout), torch.randn(12, 2, 2, 2)

        def model(x, y=None):
            line(pyro.module("layer", layer)(x).flatten(1), y)

        fit = bnn.svi(model, MeanField(model), x, Y, **QUICK | {"engine": engine, "steps": 20})
        return fit.params["layer$$$weight"] - layer.weight.detach()

    moved = fitted(torch.channels_last)
    assert moved.abs().max() > 0.01
    if engine == "eager":
        torch.testing.assert_close(moved, fitted(torch.contiguous_format), rtol=0, atol=1e-4)


def test_a_guide_with_a_transposed_parameter_trains_under_stock_pyro():
    class Own(bnn.guides.Guide):
        def setup(self, description):
            self.factor = nn.Parameter(torch.linalg.cholesky(torch.eye(2)))

        def draw(self, *args):
            normal = dist.MultivariateNormal(torch.zeros(2), scale_tril=self.factor.tril())
            scale = self.sample_site("scale", dist.LogNormal(0.0, 0.1))
            return {"w": self.sample_site("w", normal), "scale": scale}

    guide = Own(line)
    pyro.infer.SVI(line, guide, pyro.optim.Adam({}), pyro.infer.Trace_ELBO()).step(X, Y)
    assert not torch.equal(guide.factor, torch.eye(2))


def scaled_loss(factor):
    return lambda *args: factor * pyro.infer.Trace_ELBO().differentiable_loss(*args)


@pytest.mark.parametrize(
    "options",
    [
        lambda model, n: {"guide": MeanField(model), "loss": scaled_loss(n)},
        lambda model, n: {"guide": bnn.guides.Tilted(model, tilt=dist.Normal(float(n), 0.2))},
    ],
    ids=["loss", "tilt"],
)
def test_a_checkpoint_refuses_another_objective(options, tmp_path):
    def fit(n):
        model = network()
        return bnn.svi(model, x=X, y=Y, checkpoint=tmp_path / "run", **options(model, n), **QUICK)

    assert fit(1).history.equals(fit(1).history)
    with pytest.raises(ValueError, match="objective"):
        fit(3)


def test_a_start_may_hold_some_sites_and_lack_others():
    model, still = network(), QUICK | {"lr": 1e-6}
    earlier = bnn.laplace(network(0.5), X, Y, subset="last_layer")
    fit = bnn.svi(model, MeanField(model), X, Y, init=earlier, **still)
    torch.testing.assert_close(
        fit.guide.loc("0.weight"), earlier.loc["0.weight"], rtol=0, atol=1e-4
    )
    with pytest.raises(ValueError, match="none of this model's"):
        bnn.svi(line, MeanField(line), X, Y, init=earlier, **still)


def test_functions_take_draws_from_numpy():
    draws = {"w": np.array([[1.0, 2.0]]), "scale": np.ones(1)}
    (function,) = bnn.from_draws(line, draws).functions(1)
    torch.testing.assert_close(function(X), X @ torch.tensor([1.0, 2.0]))


def on_a_graph(x, links, y=None):
    line(links @ x, y)


def averaged(x, y=None):
    inner = pyro.sample("inner", dist.Normal(0.0, 1.0).expand([2, 7]).to_event(2))
    outer = pyro.sample("outer", dist.Normal(0.0, 1.0).expand([7]).to_event(1))
    pyro.sample("y", dist.Normal((x @ inner).tanh() @ outer / 7**0.5, 0.5).to_event(1), obs=y)


@pytest.mark.parametrize(
    ("model", "family", "x"),
    [
        (on_a_graph, MeanField, (X, torch.eye(12).to_sparse())),
        (kinds.fixed_noise(), pyro.infer.autoguide.AutoGaussian, torch.cat([X, 2 * X])),
        (averaged, bnn.guides.Collapsed, X),
    ],
    ids=["sparse argument", "parameters for each row", "measured gain"],
)
def test_a_saved_fit_draws_the_same(model, family, x, tmp_path):
    y = Y if isinstance(x, tuple) else Y.repeat(len(x) // 12)
    fit = bnn.svi(model, family(model), x, y, **QUICK)
    fit.save(tmp_path / "fit")
    loaded = bnn.load(tmp_path / "fit", model, data=(x, y) if isinstance(x, tuple) else None)
    torch.testing.assert_close(loaded.sample(3, seed=0), fit.sample(3, seed=0), rtol=0, atol=0)
