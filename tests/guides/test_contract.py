"""What every guide must do. A new family is one more entry in `OURS`."""

import copy
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from cases import Linear, mlp, quick_fit
from pyro.infer import SVI, Predictive, Trace_ELBO, autoguide

import pyro_bnn as bnn

SMALL = {"couplings": 2, "width": 8}
OURS = {
    "MeanField": bnn.guides.MeanField,
    "PerUnit": bnn.guides.PerUnit,
    "FullCovariance": bnn.guides.FullCovariance,
    "Flow": partial(bnn.guides.Flow, **SMALL),
    "Collapsed": bnn.guides.Collapsed,
    "Tilted": bnn.guides.Tilted,
    "Implicit": partial(bnn.guides.Implicit, width=4),
    "Dropout": partial(bnn.guides.Dropout, p=0.3),
}
WITHOUT_FREE_ENERGY = {"Dropout"}
PYROS = {
    name: getattr(autoguide, name)
    for name in (
        "AutoNormal",
        "AutoMultivariateNormal",
        "AutoLowRankMultivariateNormal",
        "AutoNormalMessenger",
    )
}


def each_of(families, but=()):
    chosen = {name: family for name, family in families.items() if name not in but}
    return pytest.mark.parametrize("family", chosen.values(), ids=list(chosen))


every_guide = each_of(OURS | PYROS)
every_bound = each_of(OURS | PYROS, but=WITHOUT_FREE_ENERGY)


def network_case(dtype=torch.float32):
    x = torch.randn(40, 2, dtype=dtype)
    return bnn.BNN(mlp(2, 12, 1).to(dtype), bnn.likelihoods.Gaussian()), x, x[:, :1].sin()


def constrained(x, y=None):
    share = pyro.sample("share", dist.Beta(2.0, 2.0))
    with pyro.plate("pair", 2):
        weights = pyro.sample("weights", dist.Dirichlet(torch.ones(3)))
        scale = pyro.sample("scale", dist.HalfNormal(1.0))
    out = pyro.sample("out", dist.Normal(torch.zeros(3), 1.0).to_event(1))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal((share * x * weights[0]) @ out, scale.sum()), obs=y)


@every_bound
def test_it_fits_compiled_to_the_exact_posterior(family):
    case = Linear.simulate(orthogonal=True)
    fit = bnn.svi(case.model, family(case.model), case.x, case.y, particles=4, seed=0)
    assert fit.diagnostics.engine == ("compiled" if fit.params else None)
    case.assert_recovered(fit.sample(10_000, seed=0)["w"])
    assert fit.free_energy(seed=0).value == pytest.approx(case.free_energy, abs=0.1)


@each_of(OURS | PYROS, but=WITHOUT_FREE_ENERGY | {"AutoLowRankMultivariateNormal"})
def test_its_free_energy_on_constrained_sites_is_stock_pyros(family):
    x, y = torch.randn(20, 3), torch.randn(20)
    fit = quick_fit(constrained, x, y, family(constrained), steps=400, engine="compiled")
    guide = fit.guide
    stock = np.array([Trace_ELBO().loss(constrained, guide, x, y) for _ in range(200)])
    estimate = fit.free_energy(seed=0)
    error = np.hypot(estimate.stderr, stock.std() / 200**0.5)
    assert abs(estimate.value - stock.mean()) < 4 * error
    if fit.trains_on_bound:
        assert abs(estimate.value - fit.history["loss"].iloc[-50:].mean()) < 1
    assert abs(fit.training_objective(seed=0).value - fit.history["loss"].iloc[-50:].mean()) < 1
    torch.testing.assert_close(fit.sample(7)["weights"].sum(-1), torch.ones(7, 2))


@every_guide
def test_it_is_seeded_and_left_as_it_was(family):
    model, x, y = network_case()
    guide = family(model)
    own_model = guide.model
    first, second = (quick_fit(model, x, y, guide) for _ in range(2))
    assert not list(guide.parameters())
    assert guide.model is own_model
    torch.testing.assert_close(first.sample(3, seed=1), second.sample(3, seed=1), rtol=0, atol=0)
    trained = first.guide
    before = copy.deepcopy(trained.state_dict())
    assert quick_fit(model, x, y, trained).params.keys() == first.params.keys()
    torch.testing.assert_close(trained.state_dict(), before, rtol=0, atol=0)
    for parameter in trained.parameters():
        parameter.data.zero_()
    torch.testing.assert_close(first.sample(3, seed=1), second.sample(3, seed=1), rtol=0, atol=0)


@each_of(OURS | {"AutoNormal": PYROS["AutoNormal"]})
def test_a_float64_network_stays_float64(family):
    model, x, y = network_case(torch.float64)
    fit = quick_fit(model, x.float().numpy(), y, family(model), engine="compiled")
    prediction, tree = fit.predict(x.float(), draws=5), fit.to_arviz(draws=5)
    tensors = [*fit.guide.parameters(), *fit.sample(2).values(), *prediction.interval()]
    assert {t.dtype for t in (*tensors, prediction.variance, prediction.log_prob(y))} == {
        torch.float64
    }
    assert {v.dtype.name for group in tree.leaves for v in group.data_vars.values()} == {"float64"}
    assert torch.get_default_dtype() is torch.float32


@every_guide
def test_a_function_draw_gives_each_input_one_value(family):
    model, x, y = network_case()
    inputs, order = torch.randn(1000, 2), torch.randperm(1000)
    functions = quick_fit(model, x, y, family(model)).functions(10, seed=0)
    for function in functions:
        whole = function(inputs)
        torch.testing.assert_close(torch.cat([function(part) for part in inputs.split(64)]), whole)
        torch.testing.assert_close(function(inputs[order]), whole[order])
    assert len({function(inputs)[0].item() for function in functions}) == 10


@every_guide
def test_its_export_survives_netcdf(family, tmp_path):
    model, x, y = network_case()
    tree = quick_fit(model, x, y, family(model)).to_arviz(draws=30, seed=0)
    tree.to_netcdf(tmp_path / "fit.nc", engine="h5netcdf")
    with xr.open_datatree(tmp_path / "fit.nc", engine="h5netcdf") as loaded:
        xr.testing.assert_identical(loaded.load(), tree)
    assert dict(tree.log_likelihood["y"].sizes) == {"chain": 1, "draw": 30, "data": 40}
    assert tree.posterior["0.weight"].dims == ("chain", "draw", "0.weight_dim_0", "0.weight_dim_1")
    np.testing.assert_array_equal(tree.observed_data["y"], y)
    assert (tree.attrs["approximate"], tree.attrs["inference_method"]) == (1, "svi")


@every_guide
def test_it_is_saved_and_loaded_without_its_rows(family, tmp_path):
    model, x, y = network_case(torch.float64)
    fit = quick_fit(model, x, y, family(model), lr=0.1)
    fit.save(tmp_path / "fit")
    loaded = bnn.load(tmp_path / "fit", network_case(torch.float64)[0])
    found = [(each.params, each.predict(x, draws=4, seed=0).mean) for each in (fit, loaded)]
    torch.testing.assert_close(*found, rtol=0, atol=0)


@each_of(OURS, but=WITHOUT_FREE_ENERGY)
def test_it_runs_under_stock_pyro(family):
    case = Linear.simulate(orthogonal=True)
    family(case.model)(case.x[:, :2], case.y)  # Leaves parameters of the same names in the store.
    guide = family(case.model)
    optimizer = pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.99})
    stock = SVI(case.model, guide, optimizer, Trace_ELBO(4, vectorize_particles=False))
    for _ in range(300):
        stock.step(case.x, case.y)
    draws = Predictive(case.model, guide=guide, num_samples=300, return_sites=["w"])(case.x)["w"]
    case.assert_recovered(draws.reshape(300, 3), mean=0.4, covariance=0.4)
    fit = bnn.from_guide(case.model, guide, data=(case.x, case.y))
    assert fit.free_energy(seed=0).value == pytest.approx(case.free_energy, abs=0.2)


@each_of(OURS)
def test_it_refuses_a_discrete_site_by_name(family):
    def model(x, y=None):
        on, w = pyro.sample("on", dist.Bernoulli(0.5)), pyro.sample("w", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(on * x @ w.expand(2), 1.0).to_event(1), obs=y)

    with pytest.raises(ValueError, match="'on' is discrete"):
        quick_fit(model, torch.randn(3, 2), torch.zeros(3), family(model))
