"""A group index, a table by group and two observed sites, beside the same model in NumPyro."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as ndist
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpyro.infer.autoguide import AutoNormal

import pyro_bnn as bnn

GROUPS, ROWS = 6, 240


def hierarchical(library, distributions, x, group, table, y, z):
    sample, normal = library.sample, distributions.Normal
    beta = sample("beta", normal(0.0, 1.0).expand([2]).to_event(1))
    slope = sample("slope", normal(0.0, 1.0))
    spread = sample("spread", distributions.LogNormal(0.0, 0.5))
    noise = sample("noise", distributions.HalfNormal(1.0))
    with library.plate("groups", len(table)):
        effect = sample("effect", normal(table @ beta, spread))
        sample("z", normal(effect, 0.3), obs=z)
    with library.plate("data", len(x)):
        sample("y", normal(effect[group] + slope * x, noise), obs=y)


def model(x, group, table, y=None, z=None):
    hierarchical(pyro, dist, x, group, table, y, z)


def in_numpyro(*arguments):
    hierarchical(numpyro, ndist, *arguments)


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    table, group, x = (
        rng.normal(size=(GROUPS, 2)),
        rng.integers(GROUPS, size=ROWS),
        rng.normal(size=ROWS),
    )
    effect = table @ [1.0, -0.5] + rng.normal(size=GROUPS)
    y = effect[group] + 0.7 * x + 1.5 * rng.normal(size=ROWS)
    return (x, group, table), {"y": y, "z": effect + 0.3 * rng.normal(size=GROUPS)}


def assert_alike(ours, theirs, mean, spread):
    for name, draws in ours.items():
        a, b = draws.numpy(), np.asarray(theirs[name])
        assert np.abs((a.mean(0) - b.mean(0)) / b.std(0)).max() < mean, name
        assert np.abs(a.std(0) / b.std(0) - 1).max() < spread, name


def test_nuts_agrees_with_numpyro(data):
    x, y = data
    mcmc = numpyro.infer.MCMC(
        numpyro.infer.NUTS(in_numpyro), num_warmup=500, num_samples=6000, progress_bar=False
    )
    mcmc.run(jax.random.key(0), *x, *y.values())
    fit = bnn.nuts(model, x, y, seed=0)
    assert (fit.diagnostics.engine, fit.diagnostics.converged) == ("compiled", True)
    assert_alike(fit.sample(4000), mcmc.get_samples(), mean=0.1, spread=0.08)


def test_minibatch_svi_agrees_with_full_batch_numpyro(data):
    x, y = data
    guide, loss = AutoNormal(in_numpyro), numpyro.infer.Trace_ELBO(16)
    optimizer = numpyro.optim.Adam(lambda step: 0.05 * 0.999**step)
    stock = numpyro.infer.SVI(in_numpyro, guide, optimizer, loss)
    result = stock.run(jax.random.key(0), 5000, *x, *y.values(), progress_bar=False)
    theirs = guide.sample_posterior(jax.random.key(1), result.params, sample_shape=(10_000,))
    fit = bnn.svi(model, bnn.guides.MeanField(model), x, y, batch_size=32, seed=0)
    assert fit.diagnostics.engine == "compiled"
    assert_alike(fit.sample(10_000, seed=0), theirs, mean=0.2, spread=0.12)
    assert fit.free_energy(seed=0).value == pytest.approx(
        float(result.losses[-500:].mean()), abs=0.2
    )


def test_each_site_is_predicted_and_scored_on_fewer_rows_than_groups(data):
    (x, group, table), y = data
    fit = bnn.svi(model, bnn.guides.MeanField(model), (x, group, table), y, steps=300, seed=0)
    new, draws = (x[:3], group[:3], table), fit.sample(50, seed=0)
    mean = draws["effect"][:, group[:3]] + draws["slope"][:, None] * torch.tensor(x[:3]).float()
    each = dist.Normal(mean, draws["noise"][:, None]).log_prob(torch.tensor(y["y"][:3]).float())
    prediction = fit.predict(new, draws=50, seed=0)
    for targets in (y["y"][:3], {"y": y["y"][:3]}, {"y": y["y"][:3], "z": y["z"]}):
        torch.testing.assert_close(prediction.log_prob(targets), each.logsumexp(0) - np.log(50))
    by_group = fit.predict(new, site="z", draws=50, seed=0)
    torch.testing.assert_close(by_group.mean, draws["effect"].mean(0))
    assert by_group.log_prob(y["z"]).shape == (GROUPS,)
    tree = fit.to_arviz(draws=10)
    assert (
        tree.posterior["effect"].dims
        == tree.log_likelihood["z"].dims
        == ("chain", "draw", "groups")
    )
