import gc
import warnings

import jax
import psutil
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import Linear, mlp, run_python
from pyro.infer.mcmc.util import initialize_model
from pyro.infer.reparam import LocScaleReparam
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_bnn as bnn
from pyro_bnn.compile.backend import on_device, to_jax, to_torch
from pyro_bnn.inference.kernel import Settings
from pyro_bnn.inference.potential import make_potential
from pyro_bnn.model.dataset import load_dataset
from pyro_bnn.model.parameters import Parameters
from pyro_bnn.objectives.log_joint import LogJoint

unjudged = pytest.mark.filterwarnings("ignore:nuts. NOT CONVERGED")


def test_linear_regression_has_the_exact_mean_and_covariance():
    case = Linear.simulate(inputs=5)
    fit = bnn.nuts(case.model, case.x, case.y, seed=0)
    assert (fit.diagnostics.engine, fit.diagnostics.converged) == ("compiled", True)
    case.assert_recovered(fit.sample(4000)["w"], mean=0.1, covariance=0.12)
    assert fit.sample(1)["w"].dtype is torch.float32


def test_a_large_likelihood_sum_needs_and_gets_float64():
    case = Linear.simulate(rows=20_000, inputs=2)
    case.noise = 0.01  # The log density is then about 25 million.
    options = {"chains": 2, "warmup": 300, "max_tree_depth": 6, "seed": 0}
    fit = bnn.nuts(case.model, case.x, case.y, sites=["w"], **options)
    assert max(fit.diagnostics.r_hat.values()) < 1.05
    case.assert_recovered(fit.sample(2000)["w"])
    with pytest.warns(RuntimeWarning, match="use float64"):
        bnn.nuts(case.model, case.x, case.y, dtype=torch.float32, draws=100, **options)


def test_constrained_sites_follow_their_conjugate_posteriors():
    def model(counts, classes):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        pyro.sample("below", dist.Uniform(0.0, rate))
        with pyro.plate("data", 4):
            pyro.sample("counts", dist.Poisson(rate), obs=counts)
            pyro.sample("classes", dist.Categorical(shares), obs=classes)

    y = {"counts": torch.tensor([3.0, 1, 4, 2]), "classes": torch.tensor([0, 0, 0, 2])}
    fit = bnn.nuts(model, None, y, seed=0)
    draws = fit.sample(800, seed=0)
    assert "'rate'" in fit.diagnostics.r_hat
    assert stats.kstest(draws["rate"], stats.gamma(12, scale=1 / 5).cdf).pvalue > 0.01
    assert stats.kstest(draws["shares"][:, 0], stats.beta(4, 3).cdf).pvalue > 0.01
    assert stats.kstest(draws["below"] / draws["rate"], "uniform").pvalue > 0.01


def test_a_reparameterised_funnel_converges_and_returns_its_original_site():
    def funnel(y):
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.5))
        pyro.sample("theta", dist.Normal(torch.zeros(5), scale).to_event(1))
        pyro.sample("y", dist.Normal(pyro.sample("m", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    model = pyro.poutine.reparam(funnel, {"theta": LocScaleReparam(0.0)})
    fit = bnn.nuts(model, None, torch.tensor(0.0), sites=["theta"], draws=4000, seed=0)
    draws = fit.sample(1000, seed=0)
    assert fit.diagnostics.converged
    assert stats.kstest(draws["scale"].log(), stats.norm(0, 1.5).cdf).pvalue > 0.01
    torch.testing.assert_close(draws["theta"], draws["theta_decentered"] * draws["scale"][:, None])


def test_the_potential_and_its_gradient_are_stock_pyros():
    net = nn.Sequential(nn.Linear(2, 6), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 1)).double()
    model = bnn.BNN(net, bnn.likelihoods.StudentT(), prior=bnn.priors.Hierarchical())
    x, y = torch.randn(30, 2).double(), torch.randn(30).double()
    dataset, parameters = load_dataset(model, x, y, Parameters(), 0)
    joint = LogJoint(dataset.description)
    sizes = [shape.numel() for shape in joint.shapes.values()]
    settings = Settings(1, 1, 0.8, 2, False, torch.float64)
    potential = make_potential(
        joint, dataset.data, parameters, torch.zeros(sum(sizes)).double(), settings
    )
    assert potential.reason is None
    stock = initialize_model(model, (x, y))[1]
    ours = jax.jit(jax.value_and_grad(potential.function))
    for flat in torch.randn(3, sum(sizes), dtype=torch.float64, requires_grad=True):
        parts = zip(joint.shapes.items(), flat.split(sizes), strict=True)
        expected = stock({name: part.reshape(shape) for (name, shape), part in parts})
        with on_device(flat.device):
            value, gradient = ours(to_jax(flat), potential.constants)
        torch.testing.assert_close(to_torch(value), expected.detach())
        torch.testing.assert_close(to_torch(gradient), torch.autograd.grad(expected, flat)[0])


def test_an_operator_without_translation_is_named_and_sampled_through_torch():
    case = Linear.simulate(orthogonal=True)

    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        mean = x @ torch.fft.ifft(torch.fft.fft(w)).real
        pyro.sample("y", dist.Normal(mean, 0.5).to_event(1), obs=y)

    with pytest.warns(RuntimeWarning, match="calls torch.*fft"):
        fit = bnn.nuts(model, case.x, case.y, chains=2, warmup=100, draws=300, seed=0)
    assert fit.diagnostics.engine == "eager"
    case.assert_recovered(fit.sample(600)["w"], mean=0.2, covariance=0.3)


@unjudged
def test_new_data_of_one_shape_compile_once_and_memory_levels_off():
    compilations, memory = [], []

    def listen(event, duration, **details):
        compilations.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for run in range(20):
            case = Linear.simulate(rows=41)
            case.y = case.y + run * case.x[:, 0]
            fit = bnn.nuts(case.model, case.x, case.y, chains=2, warmup=150, draws=100, seed=run)
            assert ((fit.sample(200)["w"].mean(0) - case.mean) / case.std).abs().max() < 0.6
            if run == 0:
                assert compilations
                compilations.clear()
            gc.collect()
            memory.append(psutil.Process().memory_info().rss)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compilations
    assert memory[-1] - memory[5] < 30e6


def test_chains_are_distinct_and_global_state_is_kept_in_a_process_that_used_jax():
    code = """
import os, jax, torch, pyro
jax.numpy.ones(3).sum()
def state():
    return dict(os.environ), dict(jax.config.values), torch.get_num_threads(), (
        pyro.distributions.is_validation_enabled(), torch.backends.mkldnn.enabled)
before = state()
from cases import Linear, bnn
assert state() == before
case = Linear.simulate()
fit = bnn.nuts(case.model, case.x, case.y, warmup=100, draws=200, seed=0)
after = state()
assert after[0] == before[0] and after[2:] == before[2:]
assert all(after[1][name] == value for name, value in before[1].items())
print(len(fit.sample(800)["w"].reshape(4, -1).unique(dim=0)), jax.numpy.ones(1).dtype)
rows = torch.utils.data.TensorDataset(case.x, case.y)
loader = torch.utils.data.DataLoader(rows, 20, num_workers=2)
print(len(bnn.svi(case.model, bnn.guides.MeanField(case.model), loader, steps=12).history))
"""
    assert run_python(code).split() == ["4", "float32", "12"]


def test_symmetric_weights_converge_on_predictions_but_not_when_named():
    x = torch.linspace(-2, 2, 60)[:, None]
    y = 2 * torch.tanh(2 * x) + 0.1 * torch.randn(60, 1)
    net = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Tanh(), nn.Linear(1, 1, bias=False))
    model = bnn.BNN(net, bnn.likelihoods.Gaussian(0.1))
    modes = bnn.from_draws(
        model, dict.fromkeys(["0.weight", "2.weight"], torch.tensor([2.0, -2.0]))
    )
    options = {"chains": 6, "warmup": 200, "draws": 200, "init": modes, "seed": 0}
    assert bnn.nuts(model, x, y, **options).diagnostics.converged
    with pytest.warns(RuntimeWarning, match="R-hat of '0.weight'"):
        bnn.nuts(model, x, y, sites=["0.weight"], **options)


@pytest.mark.parametrize("chains", [1, 2])
def test_an_unconverged_run_is_marked_wherever_it_is_shown(chains):
    model, x = bnn.BNN(mlp(1, 8, 1), bnn.likelihoods.Gaussian()), torch.randn(50, 1)
    with pytest.warns(RuntimeWarning, match="NOT CONVERGED"):
        fit = bnn.nuts(
            model, x, x.sin(), chains=chains, warmup=20, draws=30, max_tree_depth=2, seed=0
        )
    assert fit.diagnostics.converged is False
    assert "NOT CONVERGED" in repr(fit)
    assert "NOT CONVERGED" in fit.to_arviz().posterior.attrs["convergence"]


@unjudged
def test_a_seed_fixes_the_draws_for_a_loader_too():
    case = Linear.simulate()
    loader = DataLoader(TensorDataset(case.x, case.y), 16, shuffle=True)
    options = {"chains": 2, "warmup": 100, "draws": 200, "dense_mass": True}
    first, second, other = (bnn.nuts(case.model, loader, seed=s, **options) for s in (1, 1, 2))
    assert torch.equal(first.sample(400)["w"], second.sample(400)["w"])
    assert not torch.equal(first.sample(400)["w"], other.sample(400)["w"])
    case.assert_recovered(first.sample(400)["w"], mean=0.25, covariance=0.35)


def observe(mean, y):
    pyro.sample("y", dist.Normal(mean + pyro.sample("m", dist.Normal(0.0, 1.0)), 1.0), obs=y)


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (lambda y: observe(pyro.param("shift", torch.zeros(())), y), 0.0, "pyro.param 'shift'"),
        (lambda y: observe(pyro.sample("on", dist.Bernoulli(0.5)), y), 0.0, "'on' is discrete"),
        (lambda y: observe(torch.randn(()), y), 0.0, "random numbers"),
        (lambda y: observe(0.0, y), torch.nan, "'y' has no finite.*y holds nan"),
    ],
)
def test_what_nuts_cannot_sample_is_refused_by_name(model, y, message):
    with warnings.catch_warnings(action="error"), pytest.raises(ValueError, match=message):
        bnn.nuts(model, None, torch.tensor(y))
