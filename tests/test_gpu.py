from functools import partial

import pytest
import saved_kinds
import torch
from cases import Linear, mlp
from torch import nn

import pyro_bnn as bnn
from pyro_bnn.guides import MeanField

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def engine():
    """The engine that a fit on the GPU should get."""
    import jax

    from pyro_bnn.compile.backend import jax_device

    jax_device(torch.device("cpu"))
    return "compiled" if jax.default_backend() == "gpu" else "eager"


def linear_on(device):
    case = Linear.simulate(orthogonal=True)
    net = nn.Linear(3, 1, bias=False).to(device)
    return case, bnn.BNN(net, bnn.likelihoods.Gaussian(0.5), prior=bnn.priors.Normal(1.0))


@pytest.mark.parametrize("options", [{}, {"batch_size": 20}, {"engine": "eager"}])
def test_svi_finds_the_exact_posterior(engine, options):
    case, model = linear_on("cuda")
    fit = bnn.svi(model, MeanField(model), case.x, case.y, steps=3000, seed=0, **options)
    assert fit.diagnostics.engine == options.get("engine", engine)
    draws = fit.sample(5000, seed=0)["weight"]
    assert draws.is_cuda
    case.assert_recovered(draws[:, 0].cpu(), mean=0.3, covariance=0.3)
    assert fit.free_energy(seed=0).value == pytest.approx(case.free_energy, abs=0.2)


def test_nuts_and_compare_follow_the_device(tmp_path):
    case, model = linear_on("cuda")
    fits = {
        "guide": bnn.svi(model, MeanField(model), case.x, case.y, seed=0),
        "nuts": bnn.nuts(model, case.x, case.y, chains=2, warmup=200, draws=500, seed=0),
    }
    case.assert_recovered(fits["nuts"].sample(1000)["weight"][:, 0].cpu(), covariance=0.25)
    assert fits["nuts"].predict(case.x).interval()[0].is_cuda
    assert fits["nuts"].to_arviz().log_likelihood["y"].shape == (2, 500, 60)
    comparison = bnn.compare(fits, test=(case.x, case.y), seed=0)
    assert abs(comparison.table.loc["guide", "generalisation_gap"]) < 0.01
    assert comparison.table.loc["nuts", "free_energy"] == pytest.approx(case.free_energy, abs=0.4)
    assert comparison.save(tmp_path)


def test_a_model_on_the_cpu_stays_there():
    case, model = linear_on("cpu")
    fit = bnn.svi(model, MeanField(model), case.x, case.y, steps=10, engine="compiled", seed=0)
    assert not fit.sample(1)["weight"].is_cuda


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell, self.head = kind(8, 16, batch_first=True), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.cell(x)[0][:, -1])


def convolutional():
    features = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(nn.Unflatten(1, (1, 8)), *features, nn.Linear(72, 3))


def attending():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(64, 3))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Flatten(), mlp(64, 100, 3, activation=nn.ReLU)),
        convolutional,
        attending,
        lambda: Recurrent(nn.LSTM),
        lambda: Recurrent(nn.GRU),
    ],
    ids=["mlp", "cnn", "transformer", "lstm", "gru"],
)
def test_networks_learn(engine, make):
    y = torch.randint(3, (600,))
    x = torch.randn(600, 8, 8) + y[:, None, None]
    prior = bnn.priors.ScaleMixture() if make is convolutional else None
    model = bnn.BNN(make().cuda(), bnn.likelihoods.Categorical(ignore_index=-1), prior=prior)
    fit = bnn.svi(model, MeanField(model), x, y, steps=600, batch_size=64, seed=0)
    assert fit.diagnostics.engine == engine, fit.diagnostics.engine_reason
    assert (fit.predict(x, draws=20).probs.argmax(1).cpu() == y).float().mean() > 0.9


def test_a_recurrent_network_fits_eagerly_too():
    model = bnn.BNN(Recurrent(nn.LSTM).cuda(), bnn.likelihoods.Categorical())
    x, y = torch.randn(20, 4, 8), torch.randint(3, (20,))
    fit = bnn.svi(model, MeanField(model), x, y, steps=100, engine="eager", seed=0)
    assert fit.history["loss"].iloc[-1] < fit.history["loss"].iloc[0]


@pytest.mark.parametrize(
    "family",
    [
        bnn.guides.FullCovariance,
        bnn.guides.Collapsed,
        partial(bnn.guides.Flow, base="generalized_gamma", couplings=2),
        partial(bnn.guides.Flow, base="truncated_generalized_gamma", couplings=2),
        bnn.guides.Tilted,
        bnn.guides.Implicit,
        bnn.guides.PerUnit,
    ],
    ids=["full", "collapsed", "gamma", "truncated", "tilted", "implicit", "per-unit"],
)
def test_every_guide_follows_the_device(engine, family):
    x = torch.randn(200, 2)
    model = bnn.BNN(mlp(2, 3, 1).cuda(), bnn.likelihoods.Gaussian())
    fit = bnn.svi(model, family(model), x, x[:, 0] + 0.3 * torch.randn(200), steps=3000, seed=0)
    assert fit.diagnostics.engine == engine, fit.diagnostics.engine_reason
    assert (fit.predict(x).mean[:, 0].cpu() - x[:, 0]).abs().mean() < 0.2
    loss = fit.history["loss"][-200:].mean()
    assert fit.training_objective(seed=0).value == pytest.approx(loss, abs=1)
    assert fit.free_energy(seed=0).value > loss - 1
    on_cpu = fit.to("cpu")
    assert (on_cpu.predict(x).mean[:, 0] - x[:, 0]).abs().mean() < 0.2
    assert on_cpu.free_energy(seed=1).value > loss - 1


@pytest.mark.parametrize(
    "name", [name for name, kind in saved_kinds.KINDS.items() if kind.model is saved_kinds.network]
)
def test_a_posterior_moves_to_the_device_and_its_file_back(name, tmp_path):
    fit = saved_kinds.fit(name)
    moved = fit.to("cuda")
    moved.save(tmp_path / "fit")
    assert moved.predict(saved_kinds.NEW, draws=4).mean.is_cuda
    net = mlp(2, 3, 1).cuda()
    on_gpu = bnn.load(tmp_path / "fit", bnn.BNN(net, bnn.likelihoods.Gaussian()))
    assert on_gpu.predict(saved_kinds.NEW, draws=4).mean.is_cuda
    for back in (moved.to("cpu"), saved_kinds.load(name, tmp_path / "fit")):
        assert saved_kinds.answers(back) == saved_kinds.answers(fit)


def test_dropout_follows_the_device(engine):
    x = torch.randn(200, 2)
    model = bnn.BNN(mlp(2, 30, 1).cuda(), bnn.likelihoods.Gaussian(), prior=bnn.priors.Normal(1.0))
    fit = bnn.svi(model, bnn.guides.Dropout(model, p=0.05), x, x[:, 0], steps=1000, seed=0)
    assert fit.diagnostics.engine == engine, fit.diagnostics.engine_reason
    assert (fit.predict(x, draws=50).mean[:, 0].cpu() - x[:, 0]).abs().mean() < 0.2


def test_a_sweep_maps_its_seeds_on_the_device():
    def simulate(n):
        x = torch.randn(n, 3)
        return x, x.sum(1, keepdim=True) + 0.5 * torch.randn(n, 1)

    problem = bnn.singular.Problem(linear_on("cuda")[1], simulate)
    table = bnn.singular.sweep(problem, {"m": MeanField}, sizes=[200], seeds=3).table
    assert table["test_log_density"].between(-0.8, -0.68).all()


def test_a_checkpoint_resumes_on_the_device(tmp_path):
    case, model = linear_on("cuda")
    fit = partial(bnn.svi, model, MeanField(model), case.x, case.y, steps=500, seed=0)

    def interrupt(progress):
        if progress.step >= 200:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint=tmp_path / "fit", callback=interrupt)
    resumed = fit(checkpoint=tmp_path / "fit")
    torch.testing.assert_close(resumed.params, fit().params)
    assert resumed.sample(1)["weight"].is_cuda


@pytest.mark.parametrize("structure", ["diagonal", "kronecker", "full"])
def test_laplace_and_its_passes_are_those_of_the_cpu(structure):
    net, x = mlp(2, 5, 1), torch.randn(50, 2)

    def variances(device):
        model = bnn.BNN(net.to(device), bnn.likelihoods.Gaussian(0.5))
        fit = bnn.laplace(model, x, x[:, 0], structure=structure, prior_precision=10.0)
        methods = ["linearised", *["single_pass"] * (structure == "diagonal")]
        return torch.stack([fit.predict(x, method=method).epistemic for method in methods])

    expected, found = variances("cpu"), variances("cuda")
    assert found.is_cuda
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-2, atol=1e-5)
