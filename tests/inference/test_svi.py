import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optax
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import Linear, mlp, quick_fit, regression
from pyro.infer import autoguide
from scipy import optimize, stats
from torch import nn
from torch.distributions import constraints, kl_divergence
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

import pyro_bnn as bnn
from pyro_bnn.guides import MeanField


def test_a_full_covariance_guide_recovers_the_exact_posterior_and_free_energy():
    case = Linear.simulate(inputs=5)
    fit = bnn.svi(case.model, autoguide.AutoMultivariateNormal(case.model), case.x, case.y, seed=0)
    assert (fit.diagnostics.engine, fit.diagnostics.converged) == ("compiled", True)
    case.assert_recovered(fit.sample(20_000, seed=0)["w"])
    estimate = fit.free_energy(seed=0)
    assert estimate.is_bound
    assert estimate.value == pytest.approx(case.free_energy, abs=0.1)


@pytest.mark.parametrize("engine", ["compiled", "eager"])
def test_mean_field_finds_the_known_optimum(engine):
    case = Linear.simulate()
    fit = bnn.svi(case.model, MeanField(case.model), case.x, case.y, engine=engine, seed=0)
    precision = case.covariance.inverse()
    assert ((fit.guide.loc("w") - case.mean) / case.std).abs().max() < 0.2
    assert (fit.guide.scale("w") * precision.diag().sqrt() - 1).abs().max() < 0.1
    gap = (precision.diag().log().sum() - precision.logdet()).item() / 2
    assert fit.free_energy(seed=0).value == pytest.approx(case.free_energy + gap, abs=0.1)


@pytest.mark.parametrize("size", [7, 32, 100])
@pytest.mark.parametrize("source", ["memory", "subset", "sampler", "unshuffled"])
def test_any_batch_size_fits_the_posterior_of_the_rows_given(size, source):
    case = Linear.simulate(rows=100, orthogonal=True)
    larger = TensorDataset(torch.cat([case.x, case.x]), torch.cat([case.y, -case.y]))
    arguments = {
        "memory": {"x": case.x, "y": case.y, "batch_size": size},
        "subset": {"x": DataLoader(Subset(larger, range(100)), size, shuffle=True, drop_last=True)},
        "sampler": {"x": DataLoader(larger, size, sampler=SubsetRandomSampler(range(100)))},
        "unshuffled": {"x": DataLoader(Subset(larger, range(100)), size)},
    }[source]
    fit = bnn.svi(case.model, MeanField(case.model), **arguments, seed=0)
    assert fit.diagnostics.engine == "compiled"
    assert ((fit.guide.loc("w") - case.mean) / case.std).abs().max() < 0.3
    assert (fit.guide.scale("w") / case.std - 1).abs().max() < 0.2
    assert fit.free_energy(seed=0).value == pytest.approx(case.free_energy, abs=0.15)


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def test_batches_of_many_shapes_move_the_fit_to_torch():
    case = Linear.simulate(rows=45, orthogonal=True)
    sizes = [5, 7, 9, 11, 13]
    loader = DataLoader(Stream([*zip(case.x.split(sizes), case.y.split(sizes), strict=True)]), None)
    fit = bnn.svi(case.model, MeanField(case.model), loader, steps=1500, seed=0)
    assert (fit.diagnostics.engine, len(fit.history)) == ("eager", 1500)
    assert "shapes" in fit.diagnostics.engine_reason
    assert fit.free_energy(seed=0).value == pytest.approx(case.free_energy, abs=0.2)


def test_a_loader_of_single_rows_is_scaled_to_all():
    case = Linear.simulate(rows=10)
    fit = quick_fit(case.model, DataLoader(TensorDataset(case.x, case.y)), steps=10, lr=1e-9)
    whole = quick_fit(case.model, case.x, case.y, init=fit, steps=10, lr=1e-9)
    assert fit.history["fit"].mean() == pytest.approx(whole.history["fit"].mean(), rel=0.1)


class Split(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.top, self.bottom = (nn.Parameter(half.clone()) for half in weight.detach().chunk(2))

    def forward(self, x):
        return x @ torch.cat([self.top, self.bottom]).T


def test_the_reported_kl_is_the_closed_form_over_every_weight():
    first, last = nn.Linear(3, 300, bias=False), nn.Linear(300, 1)
    x, prior = torch.randn(20, 3), dist.Normal(0.0, 0.7)
    weights = torch.cat([p.flatten() for p in (*first.parameters(), *last.parameters())])
    expected = kl_divergence(dist.Normal(weights, 0.02), prior).sum().item()
    for layer in (first, Split(first.weight)):
        model = regression(nn.Sequential(layer, last), prior=prior)
        guide = MeanField(model, init_scale=0.02)
        history = quick_fit(model, x, x[:, 0], guide, batch_size=5, engine="compiled").history
        assert history["kl"].iloc[0] == pytest.approx(expected, rel=1e-5)
        np.testing.assert_allclose(history["loss"], history["fit"] + history["kl"], rtol=1e-5)


def test_a_kl_is_sampled_where_its_prior_depends_on_a_later_draw():
    def model(y):
        top = pyro.sample("top", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(pyro.sample("low", dist.Normal(top, 1.0)), 1.0), obs=y)

    def exact(y):
        low = pyro.sample("low", dist.Normal(pyro.param("loc", 2 * y / 3), (2 / 3) ** 0.5))
        pyro.sample("top", dist.Normal(low / 2, 0.5**0.5))

    fit = quick_fit(
        model, torch.tensor(1.5), guide=exact, steps=200, lr=1e-9, particles=200, engine="compiled"
    )
    assert fit.history["loss"].mean() == pytest.approx(-stats.norm(0, 3**0.5).logpdf(1.5), abs=0.02)


def test_fits_share_nothing_with_each_other_or_with_the_users_store():
    mine = pyro.param("AutoNormal.locs.0.weight", torch.ones(1))
    x = torch.randn(20, 2)

    def fit(model):
        return quick_fit(model, x, x[:, 0], autoguide.AutoNormal(model))

    narrow, wide = regression(mlp(2, 3, 1)), regression(mlp(2, 6, 1))
    alone, state = fit(wide).sample(2, seed=0), torch.get_rng_state()
    first = fit(narrow)
    before = first.predict(x, draws=5, seed=0).mean
    torch.testing.assert_close(fit(wide).sample(2, seed=0), alone, rtol=0, atol=0)
    assert torch.equal(first.predict(x, draws=5, seed=0).mean, before)
    assert dict(pyro.get_param_store().items()) == {"AutoNormal.locs.0.weight": mine}
    assert mine.item() == 1
    assert torch.equal(torch.get_rng_state(), state)


def test_fits_on_threads_equal_those_in_turn():
    case = Linear.simulate()

    def fit(seed):
        return quick_fit(case.model, case.x, case.y, steps=30, seed=seed).history["loss"].tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(fit, range(3))) == [fit(seed) for seed in range(3)]


def test_a_closed_over_module_is_trained_on_the_side():
    case, encoder = Linear.simulate(orthogonal=True), nn.Linear(1, 6)
    before = copy.deepcopy(encoder.state_dict())

    def guide(x, y=None):
        loc, log_scale = pyro.module("encoder", encoder)(torch.ones(1)).chunk(2)
        pyro.sample("w", dist.Normal(loc, log_scale.exp()).to_event(1))

    fit = bnn.svi(case.model, guide, case.x, case.y, particles=8, engine="compiled", seed=0)
    torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0)
    nn.init.zeros_(encoder.bias)
    case.assert_recovered(fit.sample(4000, seed=0)["w"])


def test_a_param_in_the_model_is_learned_and_kept():
    case = Linear.simulate(rows=200, orthogonal=True)

    def model(x, y=None):
        noise = pyro.param("noise", torch.tensor(2.0), constraint=constraints.positive)
        Linear(x, y, noise).model(x, y)

    fit = bnn.svi(model, MeanField(model), case.x, case.y, seed=0)
    best = optimize.minimize_scalar(
        lambda s: Linear(case.x, case.y, s).free_energy, bounds=(0.1, 2)
    )
    assert fit.params["noise"].item() == pytest.approx(best.x, rel=0.02)
    assert fit.predict(case.x, draws=2).aleatoric[0].item() == pytest.approx(best.x**2, rel=0.04)
    assert not pyro.get_param_store()


def positive(name, value):
    return pyro.param(name, torch.tensor(value), constraint=constraints.positive)


def test_gamma_and_beta_guides_compile_and_find_their_conjugate_posteriors():
    def model(counts, flips):
        rate, chance = (
            pyro.sample("rate", dist.Gamma(2.0, 1.0)),
            pyro.sample("p", dist.Beta(2.0, 2.0)),
        )
        with pyro.plate("data", len(counts)):
            pyro.sample("counts", dist.Poisson(rate), obs=counts)
            pyro.sample("flips", dist.Bernoulli(chance), obs=flips)

    def guide(counts, flips):
        pyro.sample("rate", dist.Gamma(positive("a", 1.0), positive("b", 1.0)))
        pyro.sample("p", dist.Beta(positive("c", 1.0), positive("d", 1.0)))

    y = {"counts": torch.tensor([3.0, 1, 4, 2]), "flips": torch.tensor([1.0, 1, 1, 0])}
    fit = bnn.svi(model, guide, None, y, particles=8, engine="compiled", seed=0)
    assert [fit.params[name].item() for name in "abcd"] == pytest.approx([12, 5, 5, 3], rel=0.1)


def test_a_site_without_rsample_uses_pyros_estimator():
    def model(y):
        on = pyro.sample("on", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(on, 1.0), obs=y)

    def guide(y):
        pyro.sample("on", dist.Bernoulli(logits=pyro.param("logit", torch.tensor(0.0))))

    fit = bnn.svi(model, guide, torch.tensor(2.0), steps=800, particles=3, seed=0)
    assert "'on' has no rsample" in fit.diagnostics.engine_reason
    assert fit.params["logit"].item() == pytest.approx(1.5, abs=0.3)


class Rounded(torch.autograd.Function):
    """Fine rounding, whose gradient passes straight through."""

    @staticmethod
    def forward(ctx, w):
        return (w * 2**20).round() / 2**20

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize(
    ("detour", "reason"),
    [
        (lambda w: w if w.abs().max() < 1e6 else -w, "Python code reads"),
        (lambda w: w + (torch.tensor(w.tolist()) - w).detach(), "Python code reads"),
        (Rounded.apply, "gradient differs"),
        (lambda w: torch.fft.ifft(torch.fft.fft(w)).real, "fft"),
    ],
)
def test_a_program_that_cannot_be_compiled_fits_eagerly(detour, reason):
    case = Linear.simulate(orthogonal=True)

    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        pyro.sample("y", dist.Normal(x @ detour(w), 0.5).to_event(1), obs=y)

    fit = bnn.svi(model, MeanField(model), case.x, case.y, steps=900, seed=0)
    assert fit.diagnostics.engine == "eager"
    assert reason in fit.diagnostics.engine_reason
    assert fit.free_energy(draws=300, seed=0).value == pytest.approx(case.free_energy, abs=0.2)
    with pytest.raises(RuntimeError, match=reason):
        quick_fit(model, case.x, case.y, engine="compiled")


@pytest.mark.parametrize(
    ("options", "engine"),
    [
        ({"optimizer": optax.adam(optax.cosine_decay_schedule(0.05, 600))}, "compiled"),
        ({"optimizer": optax.adam(0.02), "engine": "eager"}, "eager"),
        ({"optimizer": torch.optim.Adam, "lr": 0.02}, "eager"),
        ({"optimizer": pyro.optim.ClippedAdam(lambda name: {"lr": 0.05, "lrd": 0.995})}, "eager"),
        ({"loss": pyro.infer.TraceMeanField_ELBO(), "lr": 0.05, "batch_size": 20}, "eager"),
    ],
)
def test_other_optimisers_and_losses_reach_the_optimum(options, engine):
    case = Linear.simulate(orthogonal=True)
    fit = bnn.svi(case.model, MeanField(case.model), case.x, case.y, steps=600, seed=0, **options)
    assert fit.diagnostics.engine == engine
    assert fit.free_energy(seed=0).value == pytest.approx(case.free_energy, abs=0.6)
    assert fit.history["loss"].iloc[-150:].mean() == pytest.approx(case.free_energy, abs=2)


def test_a_narrow_mixture_prior_keeps_a_finite_loss_far_in_its_tail():
    net, x = mlp(2, 4, 1), torch.randn(20, 2)
    nn.init.constant_(net[0].weight, 50.0)
    model = regression(net, prior=bnn.priors.ScaleMixture(wide=0.01, narrow=1e-4))
    assert np.isfinite(quick_fit(model, x, x[:, 0], engine="compiled").history["loss"]).all()


@pytest.mark.parametrize("engine", ["auto", "eager"])
@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("where", ["x", "y"])
def test_a_nan_in_the_data_stops_with_step_cause_and_usable_parameters(engine, batch_size, where):
    data = {"x": torch.randn(200, 2), "y": torch.randn(200)}
    data[where][137] = torch.nan
    with pytest.raises(bnn.FitError, match=rf"step \d+.*{where} holds nan at \[137") as error:
        quick_fit(regression(), **data, steps=300, batch_size=batch_size, engine=engine)
    assert (error.value.step > 0) == (batch_size is not None)
    assert error.value.posterior.predict(data["x"][:5], draws=5).mean.isfinite().all()
    assert error.value.posterior.diagnostics.converged is False


def test_a_diverging_fit_keeps_its_last_good_parameters():
    case = Linear.simulate()
    with pytest.raises(bnn.FitError, match="not finite at step") as error:
        quick_fit(
            case.model, case.x, case.y, steps=100, optimizer=optax.sgd(1.0), engine="compiled"
        )
    assert all(value.isfinite().all() for value in error.value.posterior.params.values())


def test_a_fit_that_is_still_improving_says_so():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("m", dist.Normal(0.0, 1e5)), 1.0), obs=y)

    with pytest.warns(RuntimeWarning, match="still falling"):
        fit = bnn.svi(model, MeanField(model), torch.tensor(1e4), seed=0)
    assert "NOT CONVERGED" in repr(fit)


def test_a_warm_start_continues_and_leaves_its_source_alone():
    case = Linear.simulate()
    first = bnn.svi(case.model, MeanField(case.model), case.x, case.y, seed=0)
    before = first.params
    second = quick_fit(case.model, case.x, case.y, init=first, steps=20)
    assert second.history["loss"].mean() < case.free_energy + 5
    torch.testing.assert_close(first.params, before, rtol=0, atol=0)
    other = quick_fit(case.model, case.x, case.y, init=case.exact_posterior(), steps=1, lr=1e-9)
    assert ((other.guide.loc("w") - case.mean) / case.std).abs().max() < 4
    with pytest.raises(ValueError, match="shape"):
        quick_fit(case.model, case.x[:, :2], case.y, init=first)


def test_validation_keeps_the_best_state():
    case, seen = Linear.simulate(), []
    halfway = case.x, case.y / 2
    fit = quick_fit(
        case.model, case.x, case.y, steps=250, lr=0.01, validation=halfway, callback=seen.append
    )
    best = max(seen, key=lambda progress: progress.validation)
    assert seen[0].step < best.step < seen[-1].step == 250
    torch.testing.assert_close(fit.params, best.posterior.params)
    assert fit.history["validation"].idxmax() == best.step


def test_a_callback_can_stop_the_fit_and_changes_no_step():
    case = Linear.simulate()
    options = {"steps": 500, "batch_size": 9, "engine": "compiled"}
    stopped = quick_fit(case.model, case.x, case.y, callback=lambda p: p.step >= 100, **options)
    whole = quick_fit(case.model, case.x, case.y, **options)
    assert stopped.history.equals(whole.history.loc[:100])
    assert whole.history["lr"].iloc[-1] < 1e-3 * whole.history["lr"].max()


def test_the_progress_bar_is_shown_on_request(capsys):
    case = Linear.simulate()
    quick_fit(case.model, case.x, case.y)
    assert not capsys.readouterr().err
    quick_fit(case.model, case.x, case.y, progress=True)
    assert "svi" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be"),
        ({"batch_size": 2.5}, "batch_size must be"),
        ({"lr": -1}, "lr must be"),
        ({"engine": "jit"}, "engine must be"),
        ({"validation": torch.zeros(3)}, "validation must be"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "function that makes"),
        ({"guide": MeanField}, "must be an instance"),
        ({"guide": lambda x, y: pyro.param("p", torch.zeros(()))}, "does not draw.*'w'"),
        (
            {"guide": lambda x, y: pyro.sample("w", dist.Normal(positive("p", 1.0), 1.0))},
            r"'w' in shape \(\).*\(3,\)",
        ),
    ],
)
def test_bad_options_name_their_cause(options, message):
    case = Linear.simulate()
    with pytest.raises((TypeError, ValueError), match=message):
        quick_fit(case.model, case.x, case.y, **options)
