"""Laplace's method against closed forms and a Gauss-Newton matrix built the slow way."""

import copy
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import Linear, mlp, regression
from gaussians import digits, gaussian_outputs, jacobian, train, trained_mlp
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pyro_bnn as bnn
from pyro_bnn import capacity
from pyro_bnn.inference.laplace.mode import Potential

STRUCTURES = ["diagonal", "kronecker", "full"]


def classifier(net, **options):
    return bnn.BNN(net, bnn.likelihoods.Categorical(**options))


def gauss_newton(net, x):
    slopes, probs = jacobian(net, x), net(x).softmax(-1).detach()
    hessian = probs.diag_embed() - probs[:, :, None] * probs[:, None]
    return (slopes.mT @ hessian @ slopes).sum(0)


def curvature_of(fit, precision=1.0):
    covariance = fit.covariance()
    return covariance.inverse() - precision * torch.eye(len(covariance))


class Mixed(nn.Module):
    """A convolution, a norm, a layer at each position, and one that is used twice."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 2, 2, (1, 2), 1, (2, 1)), nn.LayerNorm(2)
        self.each, self.twice = nn.Linear(2, 3), nn.Linear(3, 3, bias=False)

    def forward(self, x):
        hidden = self.each(self.norm(self.conv(x).flatten(2).mT).tanh()).mean(1)
        return self.twice(self.twice(hidden).tanh())


@pytest.mark.parametrize("structure", ["kronecker", "full"])
def test_a_conjugate_model_is_exact(structure):
    case = Linear.simulate()
    fit = bnn.laplace(case.model, case.x, case.y, structure=structure)
    assert_close(fit.loc["w"], case.mean.float(), rtol=0, atol=1e-3)
    assert_close(fit.covariance(), case.covariance.float(), rtol=1e-4, atol=1e-7)
    assert fit.log_evidence == pytest.approx(-case.free_energy, abs=1e-3)
    assert fit.free_energy(seed=0).value == pytest.approx(case.free_energy, abs=1e-3)
    case.assert_recovered(fit.sample(2000, seed=0)["w"])
    x, y = torch.randn(5, 3), torch.randn(5)
    assert_close(fit.log_prob(x, y), case.predictive(x).log_prob(y).float(), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("method", ["single_pass", "linearised"])
def test_a_hand_written_layer_and_its_bias_are_one_block(method):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 0.5).expand([2, 1]).to_event(2))
        b = pyro.sample("b", dist.Normal(0.0, 3.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal((x @ w).squeeze() + b, 0.5), obs=y)

    x = torch.randn(20, 2) + 2
    design = torch.cat([x, torch.ones(20, 1)], 1)
    covariance = (design.T @ design * 4 + torch.tensor([4, 4, 1 / 9]).diag()).inverse()
    prediction = bnn.laplace(model, x, torch.randn(20)).predict(x, method=method)
    assert_close(prediction.epistemic, (design @ covariance * design).sum(1), rtol=1e-3, atol=0)


@pytest.mark.parametrize("structure", ["diagonal", "full"])
@pytest.mark.parametrize("make", [Mixed, lambda: nn.Sequential(nn.Flatten(), mlp(16, 3, 3))])
def test_the_curvature_is_the_gauss_newton_matrix(make, structure):
    net, x, y = make().double(), torch.randn(9, 1, 4, 4).double(), torch.arange(9) % 3
    fit = bnn.laplace(classifier(net), x, y, structure=structure, prior_precision=1.0)
    expected = gauss_newton(net, x)
    assert_close(curvature_of(fit), expected if structure == "full" else expected.diag().diag())


def test_kronecker_factors_are_exact_for_one_row_of_a_plain_layer():
    net, x = mlp(3, 4, 3).double(), torch.randn(1, 3).double()
    fit = bnn.laplace(classifier(net), x, torch.tensor([1]), prior_precision=2.0)
    layers = torch.block_diag(torch.ones(16, 16), torch.ones(15, 15))
    assert_close(curvature_of(fit, 2.0), gauss_newton(net, x) * layers)


def test_kronecker_factors_are_exact_for_a_convolution_with_gaussian_outputs():
    net, x = nn.Conv2d(2, 3, 2, 2, 1).double(), torch.randn(5, 2, 4, 3).double()
    fit = bnn.laplace(regression(net), x, net(x).detach(), prior_precision=1.0)
    slopes = jacobian(net, x).flatten(0, 1)
    assert_close(curvature_of(fit), slopes.T @ slopes * 4)
    expected = gaussian_outputs(net, x, fit.covariance())[1].diagonal(0, 1, 2)
    for method in ("single_pass", "linearised"):
        assert_close(fit.predict(x, method=method).epistemic.flatten(1), expected)


@given(
    structure=st.sampled_from(STRUCTURES),
    widths=st.lists(st.integers(1, 4), min_size=2, max_size=4),
)
def test_the_linearised_predictive_is_the_jacobians_for_any_widths(structure, widths):
    net, x = mlp(*widths).double(), torch.randn(6, widths[0]).double()
    fit = bnn.laplace(regression(net), x, torch.randn(6, widths[-1]), structure=structure)
    mean, covariance = gaussian_outputs(net, x, fit.covariance())
    prediction = fit.predict(x)
    assert_close((prediction.mean, prediction.epistemic), (mean, covariance.diagonal(0, 1, 2)))
    if structure != "full":  # With the covariance between units, a single pass is exact too.
        single = fit.predict(x, method="single_pass", covariance="full")
        assert_close(single.epistemic, prediction.epistemic)
    if structure == "kronecker":
        assert_close(fit.predict(x, method="single_pass").epistemic, prediction.epistemic)


class Residual(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.first, self.norm, self.head = (
            nn.Linear(3, 40),
            nn.LayerNorm(40),
            nn.Linear(40, outputs),
        )
        self.gate, self.value = nn.Linear(40, 40), nn.Linear(40, 40, bias=False)

    def forward(self, x):
        hidden = self.first(x)
        normal = self.norm(hidden)
        return self.head(hidden + nn.functional.silu(self.gate(normal)) * self.value(normal) / 2)


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_default_single_pass_keeps_kronecker_correlations_through_branches(outputs):
    net, x = Residual(outputs).double(), torch.randn(30, 3).double()
    fit = bnn.laplace(regression(net), x, net(x).detach(), prior_precision=1.0)
    expected = fit.predict(x, x_variance=0.01).epistemic
    assert_close(fit.predict(x, method="single_pass", x_variance=0.01).epistemic, expected)
    assert_close(fit.as_module()(x[:4])["epistemic"], fit.predict(x[:4]).epistemic)


def test_a_single_pass_follows_kronecker_layers_through_a_cast():
    class Cast(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x.double()).tanh().float())

    net, x = Cast(nn.Linear(2, 4).double(), nn.Linear(4, 1)), torch.randn(9, 2)
    factors = torch.ones(4, 4) + torch.eye(4), torch.eye(2)

    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(net[0].weight.detach(), 1.0).to_event(2))
        with pyro.plate("data", len(x)):
            mean = torch.func.functional_call(net, {"0.weight": w}, x)[:, 0]
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    fit = bnn.from_moments(model, {"w": net[0].weight}, covariance={"w": factors}, linearise=True)
    slopes = jacobian(net, x)[:, 0, :8].float()
    expected = (slopes @ torch.kron(*factors) * slopes).sum(1)
    assert_close(fit.predict(x, method="single_pass").epistemic, expected)


def test_a_joint_density_over_many_outputs_needs_few_draws_of_the_noise():
    net, x = mlp(2, 4, 12).double(), torch.randn(20, 2).double()
    y = net(x).detach() + 0.3 * torch.randn(20, 12)
    fit = bnn.laplace(bnn.BNN(net, bnn.likelihoods.Gaussian()), x, y)
    sites = [name for name, _ in net.named_parameters()]
    mean, covariance = gaussian_outputs(net, x, fit.covariance(*sites))
    levels = torch.special.ndtri((torch.arange(400.0) + 0.5) / 400)
    noise = fit.loc["noise_scale"] * (levels * fit.covariance("noise_scale").sqrt()).exp()
    each = dist.MultivariateNormal(mean, covariance + noise.view(-1, 1, 1, 1) ** 2 * torch.eye(12))
    expected = each.log_prob(y).logsumexp(0) - math.log(400)
    assert_close(fit.log_prob(x, y), expected, rtol=0, atol=2e-3)


def test_padding_does_not_change_the_curvature(monkeypatch):
    class Pooled(nn.Linear):
        def forward(self, x):
            return (super().forward(x[..., 1:]) * x[..., :1]).sum(1)

    net, x, y = Pooled(2, 3).double(), torch.randn(9, 5, 3).double(), torch.arange(9) % 3
    x[..., 0] = torch.arange(5) <= y[:, None]
    other = torch.where(x[..., :1] > 0, x, 100 * x)[:, :4]
    fits = [bnn.laplace(classifier(net), each, y, prior_precision=1.0) for each in (x, other)]
    assert_close(fits[0].covariance(), fits[1].covariance())
    covariance = gaussian_outputs(net, x, fits[0].covariance())[1]
    same = bnn.from_moments(regression(net), net, covariance=fits[0].covariance(), linearise=True)
    assert_close(same.predict(x).epistemic, covariance.diagonal(0, 1, 2))
    # Backward passes of four rows are multiplied out in smaller parts, each with its own tokens.
    monkeypatch.setattr("pyro_bnn.posterior.gaussian.jacobians.BLOCK_ELEMENTS", 200)
    assert_close(same.predict(x).epistemic, covariance.diagonal(0, 1, 2))


@pytest.mark.parametrize(
    ("observed", "information"),
    [
        (lambda f: dist.Bernoulli(logits=f), lambda f: f.sigmoid() * (-f).sigmoid()),
        (lambda f: dist.Poisson(f.exp()), torch.exp),
        (lambda f: dist.Normal(0.0, f.exp()), lambda f: 2 + 0 * f),
        (lambda f: dist.StudentT(4.0, f, 0.5), lambda f: 5 / 7 * 4 + 0 * f),
        (lambda f: dist.Exponential(f.exp()), lambda f: 1 + 0 * f),
    ],
)
def test_the_fisher_information_of_each_family(observed, information):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with (
            pyro.plate("data", len(x)),
            pyro.poutine.scale(scale=3.0),
            pyro.poutine.mask(mask=x > 0),
        ):
            pyro.sample("y", observed(w * x), obs=y)

    x = torch.linspace(-1, 1, 400)
    fit = bnn.laplace(model, x, observed(0.7 * x).sample(), at={"w": 0.7}, prior_precision="model")
    expected = 1 + 3 * (information(0.7 * x) * x**2)[x > 0].sum().item()
    estimated = isinstance(observed(x), dist.Exponential)
    assert 1 / fit.covariance().item() == pytest.approx(expected, rel=0.15 if estimated else 1e-4)


def test_many_outputs_are_projected_and_ignored_labels_left_out():
    net, x = nn.Linear(2, 50).double(), torch.randn(30, 4, 2).double()
    y = torch.randint(50, (30, 4)).masked_fill(torch.arange(4) > 1, -1)
    fit = bnn.laplace(
        classifier(net, ignore_index=-1), x, y, structure="diagonal", prior_precision=1
    )
    ratios = curvature_of(fit).diag() / gauss_newton(net, x[:, :2].flatten(0, 1)).diag()
    assert (ratios - 1).abs().max() < 0.5
    assert ratios.mean() == pytest.approx(1, abs=0.03)
    assert fit.default_method == "single_pass"


def test_the_prior_and_the_noise_maximise_the_marginal_likelihood():
    net, x = nn.Linear(8, 1, bias=False), torch.randn(200, 8)
    y = x @ torch.randn(8, 1) * 0.3 + 0.2 * torch.randn(200, 1)
    net.weight.data = torch.linalg.lstsq(x, y).solution.T
    fit = bnn.laplace(bnn.BNN(net, bnn.likelihoods.Gaussian()), x, y)

    def evidence(precision, noise):
        covariance = x @ x.T / precision + noise**2 * torch.eye(200)
        return dist.MultivariateNormal(torch.zeros(200), covariance).log_prob(y[:, 0]).item()

    best = fit.prior_precision, fit.loc["noise_scale"].item()
    assert fit.log_evidence == pytest.approx(evidence(*best), abs=0.05)
    for a, b in [(1.2, 1), (0.8, 1), (1, 1.03), (1, 0.97)]:
        assert evidence(best[0] * a, best[1] * b) < evidence(*best)
    assert fit.sample(2000, seed=0)["noise_scale"].log().std() == pytest.approx(0.05, rel=0.1)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_the_noise_of_a_wide_network_stays_near_its_residuals(structure):
    net, x = mlp(3, 60, 1), torch.randn(50, 3)
    y = net(x).detach() + 0.01 * torch.randn(50, 1)
    fit = bnn.laplace(bnn.BNN(net, bnn.likelihoods.Gaussian()), x, y, structure=structure)
    assert 0.008 < fit.loc["noise_scale"] < 0.018


def test_other_sites_get_their_mode_and_a_spread():
    net, x = nn.Linear(50, 1, bias=False), torch.randn(300, 50)
    y = net(x).detach() + 0.3 * dist.StudentT(4.0).sample((300, 1))
    model = bnn.BNN(net, bnn.likelihoods.StudentT(), prior=bnn.priors.Hierarchical())
    fit = bnn.laplace(model, x, y, prior_precision="model")
    assert fit.loc["noise_scale"].item() == pytest.approx(0.3, rel=0.15)
    assert fit.loc["prior_scale"].item() == pytest.approx(
        net.weight.detach().norm().item(), rel=0.03
    )
    assert fit.covariance("prior_scale").item() == pytest.approx(1 / 100, rel=0.05)
    assert fit.prior_precision is None
    assert math.isfinite(fit.free_energy(draws=20, seed=0).value)


@pytest.fixture(scope="module")
def pretrained():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net, x = trained_mlp(2)
    return net, [part[:600] for part in digits()], (x, digits()[1][600:])


@pytest.mark.parametrize(
    "options", [{}, {"structure": "diagonal"}, {"subset": "last_layer", "structure": "full"}]
)
def test_a_pretrained_classifier_keeps_its_weights_and_accuracy(pretrained, options):
    net, rows, (x, y) = pretrained
    before = copy.deepcopy(net.state_dict())
    fit = bnn.laplace(classifier(net), *rows, **options)
    assert_close(fit.loc, dict(before), rtol=0, atol=0)
    assert_close(net.state_dict(), before, rtol=0, atol=0)
    accuracy = (net(x).argmax(1) == y).float().mean().item()
    for method in (None, "single_pass"):
        probs = fit.predict(x, method=method).probs
        assert (probs.argmax(1) == y).float().mean().item() == pytest.approx(accuracy, abs=0.01)


@pytest.fixture(scope="module")
def clusters():
    """A network that fits three sorted clusters with a wide margin."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        y = torch.arange(600) // 200
        x, new = 4 * torch.eye(3)[y] + 0.5 * torch.randn(2, 600, 3)
        return train(mlp(3, 16, 3, activation=nn.ReLU), x, y, steps=400), x, y, new


@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_network_with_a_wide_margin_is_not_made_worse(clusters, structure):
    net, x, y, new = clusters
    fit = bnn.laplace(classifier(net), x, y, structure=structure)
    plain = -nn.functional.cross_entropy(net(new), y).item()
    assert plain - 0.07 < fit.log_prob(new, y).mean() < plain - 0.02
    between = torch.full((1, 3), 4.0)
    assert fit.predict(between).mutual_information > 3 * fit.predict(new).mutual_information.mean()


def test_a_loader_narrows_the_prior_alike(clusters):
    net, x, y, _ = clusters
    fit = bnn.laplace(classifier(net), DataLoader(TensorDataset(x, y), 50, shuffle=True))
    expected = bnn.laplace(classifier(net), x, y)
    assert fit.prior_precision == pytest.approx(expected.prior_precision, rel=1e-2)
    given = bnn.laplace(classifier(net), x, y, prior_precision=expected.prior_precision)
    assert_close(given.covariance(), expected.covariance())


def test_large_weights_and_a_diagonal_curvature_do_not_swamp_a_regression():
    net, x = nn.Linear(2000, 1), 1 + 0.01 * torch.randn(2, 100, 2000)
    net.weight.data = torch.randn(1, 2000)
    y = net(x).detach() + 0.5 * torch.randn(2, 100, 1)
    fit = bnn.laplace(regression(net), x[0], y[0], structure="diagonal")
    plain = dist.Normal(net(x[1]), 0.5).log_prob(y[1]).mean()
    assert fit.log_prob(x[1], y[1]).mean() > plain - 0.3


def test_what_cannot_fit_in_memory_is_refused_with_its_size(monkeypatch):
    def model(x, y=None):  # Its mode would take minutes to find.
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([1000, 1000]).to_event(2))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal((x @ w).sin().sum(1), 1.0), obs=y)

    x, y = torch.randn(4, 1000), torch.randn(4)
    monkeypatch.setattr(Potential, "mode", lambda *_: pytest.fail("the refusal came late"))
    with pytest.raises(ValueError, match=r"1,000,000 weights.*40,000.0 GB.*'kronecker'"):
        bnn.laplace(model, x, y, structure="full")
    fit = bnn.from_moments(model, {"w": torch.zeros(1000, 1000)}, {"w": 1.0})
    with pytest.raises(ValueError, match=r"dense covariance of 1,000,000 weights needs .* GB"):
        fit.covariance()
    monkeypatch.setattr(capacity, "capacity", lambda device: 5e7)
    with pytest.raises(ValueError, match=r"kronecker .* needs about 0.1 GB.*last_layer"):
        bnn.laplace(model, x, y)


@pytest.mark.parametrize(
    ("subset", "sites"),
    [
        ("last_layer", ["twice.weight"]),
        ("conv", ["conv.weight", "conv.bias"]),
        (["*.bias", "each.weight"], ["conv.bias", "norm.bias", "each.weight", "each.bias"]),
    ],
)
def test_a_subset_holds_the_other_weights(subset, sites):
    net, x, y = Mixed().double(), torch.randn(9, 1, 4, 4).double(), torch.arange(9) % 3
    fit = bnn.laplace(classifier(net), x, y, subset=subset, structure="full", prior_precision=1)
    assert list(fit.sample(2)) == sites
    for name, value in net.named_parameters():
        value.requires_grad_(name in sites)
    assert_close(curvature_of(fit), gauss_newton(net, x))
    with pytest.raises(ValueError, match="point mass"):
        fit.free_energy()


def test_a_loader_and_a_network_that_squeezes_give_the_same_fit():
    class Squeezed(nn.Sequential):
        def forward(self, x):
            return super().forward(x).squeeze()

    net, x, y = mlp(2, 3, 1).double(), torch.randn(21, 2).double(), torch.randn(21)
    expected = bnn.laplace(regression(net), x, y)
    loader = DataLoader(TensorDataset(x, y), 8, shuffle=True)
    for fit in (
        bnn.laplace(regression(net), loader),
        bnn.laplace(regression(Squeezed(*net)), x, y),
    ):
        assert_close(fit.covariance(), expected.covariance(), rtol=1e-4, atol=1e-7)
        assert_close(
            fit.predict(x).epistemic.flatten(),
            expected.predict(x).epistemic.flatten(),
            rtol=1e-4,
            atol=0,
        )


@torch.library.custom_op("laplace_tests::halves", mutates_args=())
def halves(x: torch.Tensor) -> list[torch.Tensor]:
    """`vmap` has no way to map this."""
    return [part.clone() for part in x.chunk(2, -1)]


@pytest.mark.parametrize("recurrent", [True, False])
def test_the_last_layer_behind_a_backbone_that_cannot_be_mapped(recurrent):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.LSTM(4, 2, batch_first=True), nn.Linear(2, 3)

        def features(self, x):
            return (self.body(x) if recurrent else halves(x))[0][:, -1]

        def forward(self, x):
            return self.head(self.features(x))

    net, x, y = Net(), torch.randn(9, 3, 4), torch.arange(9) % 3
    fit = bnn.laplace(classifier(net), x, y, subset="last_layer")
    features = net.features(x).detach()
    expected = bnn.laplace(classifier(net.head), features, y).predict(features).probs
    assert_close(fit.predict(x).probs, expected)


def test_every_member_agrees_on_the_linearised_network():
    x = torch.linspace(-2, 2, 30)[:, None]
    y = x.sin() + 0.1 * torch.randn(30, 1)
    net = train(mlp(1, 8, 1), x, y, loss=nn.functional.mse_loss)
    fit = bnn.laplace(bnn.BNN(net, bnn.likelihoods.Gaussian(0.1)), x, y, structure="full")
    prediction = fit.predict(x)
    assert prediction.method == "linearised"
    assert (
        fit.predict(x, method="sampling", seed=0).epistemic.mean()
        > 10 * prediction.epistemic.mean()
    )
    assert_close(fit.log_prob(x, y), prediction.log_prob(y))
    curves = torch.stack([function(x) for function in fit.functions(150, seed=0)])
    assert_close(curves.var(0), prediction.epistemic, rtol=0.4, atol=0)
    tree = fit.to_arviz(draws=500, seed=0)
    assert tree.attrs["approximate"] == 1
    drawn = torch.tensor(tree.log_likelihood["y"].values[0]).logsumexp(0) - math.log(500)
    assert_close(drawn, prediction.log_prob(y), rtol=0, atol=0.2)
    table = bnn.compare({"laplace": fit}, test=(x, y), draws=100, seed=0).table
    assert table.loc["laplace", "test_log_density"] == pytest.approx(
        prediction.log_prob(y).mean().item()
    )
    point = torch.tensor([[0.3]], requires_grad=True)
    (function,) = fit.functions(1, seed=0)
    slope = (function(point + 0.01) - function(point - 0.01)) / 0.02
    assert_close(torch.autograd.grad(function(point).sum(), point)[0], slope, rtol=0.02, atol=0)
    with pytest.raises(ValueError, match=r"needs independent layers.*linearised"):
        fit.predict(x, method="single_pass")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"structure": "kron"}, "'kronecker'"),
        ({"subset": "0.wieght"}, r"nearest are \['0.weight'"),
        ({"subset": 3}, "subset must be"),
        ({"prior_precision": -1.0}, "prior_precision must be positive"),
        ({"prior_precision": "auto"}, "'tune' or 'model'"),
        ({"at": {"0.bias": torch.zeros(3)}}, r"shape \(3,\).*shape \(4,\)"),
        ({"at": {"bias": 0.0}}, "no site 'bias'"),
        ({"y": None}, "pass the targets"),
        ({"y": torch.full((9,), torch.nan)}, "y holds nan"),
        (
            {"structure": "full", "model": regression(mlp(2, 3000, 1))},
            "12,001 weights is too large",
        ),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bnn.laplace(
            **{"model": regression(), "x": torch.randn(9, 2), "y": torch.randn(9)} | options
        )
