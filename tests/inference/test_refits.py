import jax
import optax
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import Linear, mlp, quick_fit, regression
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import autoguide
from torch.utils.data import DataLoader, TensorDataset

import pyro_bnn as bnn
from pyro_bnn import guides
from pyro_bnn.compile.record import record
from pyro_bnn.inference.feeds import make_feed
from pyro_bnn.inference.padding import bucket
from pyro_bnn.inference.planning import plan_fit

OPTIONS = {"Dropout": {"p": 0.2}, "Flow": {"couplings": 4, "width": 2}}
OURS = [name for name in guides.__all__ if name != "Guide"]


def make(name, model):
    family = getattr(guides, name, None) or getattr(autoguide, name)
    return family(model, **OPTIONS.get(name, {}))


@pytest.fixture
def compilations():
    events = []

    def listen(event, seconds, **_):
        events.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@given(st.integers(1, 10**7))
def test_a_bucket_wastes_little_and_serves_many_lengths(rows):
    assert rows <= bucket(rows) == bucket(bucket(rows)) < max(1.25 * rows, rows + 64)
    assert bucket(bucket(rows) + 1) >= bucket(rows) + 64


@pytest.mark.parametrize("batch_size", [None, 8])
def test_refits_compile_once_and_follow_the_exact_posterior(batch_size, compilations):
    pool, counts = Linear.simulate(rows=40, orthogonal=True), []

    def refit(rows, init):
        x, y, guide = pool.x[:rows], pool.y[:rows], guides.FullCovariance(pool.model)
        compilations.clear()
        return bnn.svi(pool.model, guide, x, y, batch_size=batch_size, init=init, seed=rows)

    fit = cold = refit(19, pool.exact_posterior())
    for rows in range(20, 32):
        fit = refit(rows, fit)
        counts.append(len(compilations))
        assert fit.diagnostics.steps < cold.diagnostics.steps / 2
    assert counts == [0] * 12
    assert (fit.diagnostics.engine, fit.diagnostics.converged) == ("compiled", True)
    case = Linear(pool.x[:31], pool.y[:31])
    case.assert_recovered(fit.sample(20_000, seed=0)["w"])
    assert fit.free_energy(seed=0).value == pytest.approx(case.free_energy, abs=0.05)

    # Other targets put the optimum far away, which calls for a fit of full length.
    pool.y *= -1
    fit, case = refit(31, fit), Linear(pool.x[:31], pool.y[:31])
    assert fit.diagnostics.steps >= cold.diagnostics.steps / 1.5
    case.assert_recovered(fit.sample(20_000, seed=0)["w"])


def planned(model, guide, x, y, **options):
    init = quick_fit(model, x, y, guide, steps=2)
    training = plan_fit(model, guide, x, y, init=init, seed=len(x), **options).training
    return training, make_feed(training).example()


def assert_padding_changes_nothing(training, example):
    def loss_and_gradients(*batch):
        with training.parameters.running(0), torch.enable_grad():
            terms = training.terms(*batch)
            return terms, torch.autograd.grad(terms[0], training.parameters.learned)

    assert len(example.weights) == 64
    real = loss_and_gradients(training.batches.dataset.data)
    padded = loss_and_gradients(example.batch, example.weights)
    torch.testing.assert_close(padded, real, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", [*OURS, "AutoNormal", "AutoNormalMessenger"])
def test_each_guide_records_one_program_with_the_loss_of_the_real_rows(name):
    model, x, graphs = regression(mlp(2, 3, 1)), torch.randn(21, 2), []
    for rows in (20, 21):
        training, example = planned(model, make(name, model), x[:rows], x[:rows, 0])
        with training.parameters.running(0):
            terms = lambda *_: training.terms(*example[:2])  # noqa: B023, E731
            graphs.append(record(terms, training.parameters.learned).graph)
    assert graphs[0] == graphs[1]
    if name != "Dropout":  # Its masks, one for each row, are other draws at another length.
        assert_padding_changes_nothing(training, example)


def weights():
    spread = pyro.sample("spread", dist.LogNormal(0.0, 1.0))
    return pyro.sample("w", dist.Normal(0.0, spread).expand([2]).to_event(1))


def in_the_event(x, y):
    pyro.sample("y", dist.Normal(x @ weights(), 0.5).to_event(1), obs=y)


def masked_and_scaled(x, y):
    mean = x @ weights()
    with pyro.poutine.mask(mask=x[:, 0] > -1), pyro.poutine.scale(scale=x[:, 1].exp()):
        pyro.sample("y", dist.Normal(mean, 0.5), obs=y)


def with_a_factor(x, y):
    in_the_event(x, y)
    pyro.factor("penalty", -x[:, 0].square())
    pyro.sample(
        "total", dist.Normal(pyro.sample("m", dist.Normal(0.0, 1.0)), 1.0), obs=x.new_ones(())
    )


def rows_last(x, y):
    mean = weights()[:, None] * x.T
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Laplace(mean, 1.0), obs=y.expand(2, -1))


@pytest.mark.parametrize(
    ("model", "name"),
    [
        *((m, "Collapsed") for m in (in_the_event, masked_and_scaled, with_a_factor)),
        *((m, "MeanField") for m in (in_the_event, masked_and_scaled, with_a_factor, rows_last)),
    ],
)
def test_padding_respects_the_models_own_events_masks_and_scales(model, name):
    x = torch.randn(20, 2)
    assert_padding_changes_nothing(*planned(model, make(name, model), x, x.sum(1)))


def centred(x, y):
    in_the_event(x - x.mean(0), y)


def narrowing(x, y):
    pyro.sample("spread", dist.LogNormal(0.0, 1.0))
    pyro.sample("w", dist.Normal(pyro.param("loc", torch.zeros(2)), len(x) ** -0.5).to_event(1))


def amortised(x, y):
    pyro.sample("spread", dist.LogNormal(0.0, 1.0))
    pyro.sample("w", dist.Normal(pyro.param("gain", torch.zeros(2)) * x.mean(0), 1.0).to_event(1))


@pytest.mark.parametrize(
    ("model", "guide"),
    [(centred, guides.MeanField(centred)), (in_the_event, narrowing), (in_the_event, amortised)],
)
def test_rows_are_not_padded_where_that_would_change_the_loss(model, guide):
    x = torch.randn(20, 2)
    example = planned(model, guide, x, x.sum(1))[1]
    assert example.weights is None
    assert torch.equal(example.batch.tensors["x"], x)


def test_a_collapsed_refit_is_conditioned_on_the_real_rows(compilations):
    pool = Linear.simulate(rows=22)

    def model(x, y=None):
        pyro.sample("unused", dist.Normal(0.0, 1.0))
        pool.model(x, y)

    fit = quick_fit(model, pool.x[:20], pool.y[:20], guides.Collapsed(model))
    for rows in (21, 22):
        compilations.clear()
        x, y, guide = pool.x[:rows], pool.y[:rows], guides.Collapsed(model)
        fit = quick_fit(model, x, y, guide, init=fit, steps=600, engine="compiled")
    assert not compilations
    pool.assert_recovered(fit.sample(5000, seed=0)["w"])
    assert fit.history["loss"].iloc[-20:].mean() == pytest.approx(pool.free_energy, abs=0.05)


def test_a_loaders_refits_compile_once_and_count_each_row_equally(compilations):
    pool = Linear.simulate(rows=20)
    fit = start = quick_fit(
        pool.model, pool.x, pool.y, guides.MeanField(pool.model, init_scale=1e-6)
    )
    for rows in (17, 18, 20):
        compilations.clear()
        loader = DataLoader(TensorDataset(pool.x[:rows], pool.y[:rows]), 8)
        fit = quick_fit(pool.model, loader, init=start, steps=3, lr=1e-12, engine="compiled")
        assert rows == 17 or not compilations
        log_prob = dist.Normal(pool.x @ start.guide.loc("w"), 0.5).log_prob(pool.y)[:rows].sum()
        assert fit.history["fit"].mean() == pytest.approx(-log_prob.item(), rel=1e-4)


@pytest.mark.parametrize("name", OURS)
def test_a_warm_start_under_another_seed_is_the_same_distribution(name):
    model, x = regression(mlp(2, 3, 1)), torch.randn(20, 2)
    first = quick_fit(model, x, x[:, 0], make(name, model), lr=0.1, steps=3)
    second = quick_fit(model, x, x[:, 0], make(name, model), init=first, lr=1e-12, steps=1, seed=1)
    torch.testing.assert_close(second.sample(3, seed=0), first.sample(3, seed=0))


def test_an_equal_optax_optimiser_compiles_nothing_and_another_is_not_mistaken(compilations):
    case, rate = Linear.simulate(), [1e-3]

    def moved():
        compilations.clear()
        optimizer = optax.adam(lambda step: rate[0])
        fit = quick_fit(case.model, case.x, case.y, optimizer=optimizer, steps=1, engine="compiled")
        return fit.guide.loc("w")

    first = moved()
    assert torch.equal(moved(), first)
    assert not compilations
    rate[0] = 3e-3
    torch.testing.assert_close((moved() - first).abs(), torch.full((3,), 2e-3))
