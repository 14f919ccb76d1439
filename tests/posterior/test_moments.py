"""`from_moments`, calibration and sensitivity."""

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import Linear, mlp, regression
from gaussians import around, gaussian_outputs
from torch import nn
from torch.testing import assert_close

import pyro_bnn as bnn


def random_covariance(size):
    factor = torch.randn(size, size) / size
    return factor @ factor.T + 0.01 * torch.eye(size)


def test_every_form_of_covariance_is_drawn_and_carried():
    net, x = mlp(2, 3, 2, 2, activation=nn.Identity), torch.randn(4, 2)
    outputs, inputs, whole, bias = map(random_covariance, (3, 3, 8, 2))
    bases, variances = [torch.linalg.qr(torch.randn(2, 2))[0] for _ in "ab"], torch.rand(2, 2) / 9
    given = {
        ("0.weight", "0.bias"): (outputs, inputs),
        ("2.weight", "2.bias"): whole,
        "4.weight": (*bases, variances),
        "4.bias": bias,
    }
    order = [0, 1, 3, 4, 6, 7, 2, 5, 8]  # The bias is the last input of each unit.
    basis = torch.kron(*(each.contiguous() for each in bases))
    expected = torch.block_diag(
        torch.kron(outputs, inputs)[order][:, order],
        whole,
        basis * variances.flatten() @ basis.T,
        bias,
    )
    fit = bnn.from_moments(regression(net), net, covariance=given)
    assert_close(fit.covariance(), expected)
    draws = torch.cat([each.flatten(1) for each in fit.sample(8000, seed=0).values()], 1)
    assert_close(draws.T.cov(), expected, rtol=0, atol=0.06 * expected.max().item())
    found = fit.predict(x, method="single_pass", covariance="full").epistemic
    assert_close(found, fit.predict(x, draws=8000, seed=0).epistemic, rtol=0.06, atol=0)
    linear = bnn.from_moments(regression(net), net, covariance=given, linearise=True).predict(x)
    assert_close(linear.epistemic, gaussian_outputs(net, x, expected)[1].diagonal(0, 1, 2))


def test_the_exact_posterior_has_the_exact_free_energy():
    case = Linear.simulate()
    mean, data = {"w": case.mean.numpy()}, (case.x, case.y)
    fit = bnn.from_moments(case.model, mean, covariance=case.covariance.numpy(), data=data)
    assert fit.free_energy(seed=0).value == pytest.approx(case.free_energy, abs=1e-3)
    table = bnn.compare({"moments": fit}, test=data, draws=200, seed=0).table
    expected = case.predictive(case.x).log_prob(case.y).mean().item()
    assert table.loc["moments", "test_log_density"] == pytest.approx(expected, abs=0.01)


def test_sites_without_a_variance_are_held_and_nothing_given_is_kept():
    net, x, variance = mlp(2, 3, 1), torch.randn(4, 2), torch.tensor([0.3])
    model = bnn.BNN(net, bnn.likelihoods.Gaussian())
    fit = bnn.from_moments(model, {"noise_scale": 0.2}, {"2.bias": variance})
    variance.zero_()
    prediction = fit.predict(x, method="single_pass")
    assert list(fit.sample(1)) == ["2.bias"]
    assert_close(prediction.mean, net(x).detach())
    assert_close(prediction.variance, torch.full((4, 1), 0.34))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no site has a variance"),
        ({"variance": {"0.wieght": 1.0}}, r"nearest are \['0.weight'"),
        ({"mean": {"0.wieght": 1.0}, "variance": {"0.bias": 1.0}}, r"nearest are \['0.weight'"),
        ({"mean": {"0.bias": torch.ones(3)}, "variance": {"0.bias": 1.0}}, r"\(3,\).*\(4,\)"),
        ({"variance": {"0.bias": torch.ones(3)}}, r"\(3,\).*\(4,\)"),
        ({"variance": {"0.bias": -1.0}}, "not negative"),
        ({"variance": {"0.bias": 1.0}, "covariance": {"0.bias": torch.eye(4)}}, "more than one"),
        ({"covariance": {"0.bias": torch.eye(3)}}, r"\(3, 3\), not \(4, 4\)"),
        ({"covariance": {"0.bias": -torch.eye(4)}}, "positive semi-definite"),
        ({"covariance": {"0.weight": (torch.eye(4), torch.eye(3))}}, "do not fit"),
        ({"mean": {"noise_scale": 1.0}, "variance": {"noise_scale": 1.0}}, "constrained"),
    ],
)
def test_from_moments_refuses(options, message):
    model, data = (
        bnn.BNN(mlp(2, 4, 1), bnn.likelihoods.Gaussian()),
        (torch.randn(5, 2), torch.randn(5)),
    )
    with pytest.raises(ValueError, match=message):
        bnn.from_moments(model, **{"mean": {}} | options).predict(data[0])


def test_a_covariance_that_is_not_one_layers_is_refused_by_a_single_pass():
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal((x * w).sum(1), 1.0), obs=y)

    covariance, x = random_covariance(2), torch.randn(50, 2)
    fit = bnn.from_moments(model, {"w": torch.ones(2)}, covariance=covariance)
    with pytest.raises(ValueError, match="covariance of w is not that of one"):
        fit.predict(x, method="single_pass")
    assert_close(fit.predict(x, method="linearised").epistemic, (x @ covariance * x).sum(1))
    assert fit.calibrate(x, torch.randn(50)).default_method == "linearised"


@pytest.mark.parametrize("scale", [0.25, 6.0])
def test_calibration_recovers_the_scale_and_keeps_it(scale):
    net, x = nn.Linear(4, 1), torch.randn(3000, 4)
    fit = bnn.from_moments(regression(net), net, {"weight": 0.5})
    variance = 0.5 * x.square().sum(1, keepdim=True)
    y = net(x).detach() + (scale * variance + 0.25).sqrt() * torch.randn(3000, 1)
    calibrated = fit.calibrate(x, y)
    assert calibrated.variance_scale == pytest.approx(scale, rel=0.12)
    assert (fit.variance_scale, fit.default_method) == (1, "sampling")
    assert_close(fit.predict(x, method="single_pass").epistemic, variance)
    prediction = calibrated.predict(x)
    assert_close(prediction.epistemic, calibrated.variance_scale * variance)
    assert_close(calibrated.as_module(x[:2])(x)["variance"], prediction.variance)
    assert_close(calibrated.log_prob(x, y), prediction.log_prob(y))
    assert calibrated.calibrate(x, y).variance_scale == calibrated.variance_scale


def test_rows_that_say_little_about_the_scale_leave_the_variance_standing():
    net, x = nn.Linear(4, 1), torch.randn(20, 4)
    fit = bnn.from_moments(regression(net), net, {"weight": 1e-3})
    assert 0.5 < fit.calibrate(x, net(x).detach()).variance_scale < 1


def test_calibration_mends_an_underconfident_classifier():
    net, x = nn.Linear(4, 3), 4 * torch.randn(1500, 4)
    y = dist.Categorical(logits=net(x)).sample()
    model = bnn.BNN(net, bnn.likelihoods.Categorical())
    fit = around(net, 3.0, bnn.likelihoods.Categorical())
    before, calibrated = fit.predict(x, method="single_pass").log_prob(y), fit.calibrate(x, y)
    truth = -nn.functional.cross_entropy(net(x), y)
    assert calibrated.log_prob(x, y).mean() >= truth - 5e-3 > before.mean() + 0.1
    for test in (None, (x[:200], y[:200])):
        fits = {"laplace": bnn.laplace(model, x[:200], y[:200])}
        fits["calibrated"] = fits["laplace"].calibrate(x, y)
        report = bnn.compare(fits | {"no data": calibrated} if test else fits, test=test, draws=100)
    scores = [
        each.predict(test[0]).log_prob(test[1]).mean() for each in (*fits.values(), calibrated)
    ]
    assert report.table["test_log_density"].tolist() == pytest.approx(list(map(float, scores)))
    assert report.table["accuracy"].nunique() == 1
    with pytest.raises(ValueError, match="y holds no value"):
        fit.calibrate(x)
    with pytest.raises(ValueError, match="needs Gaussian weights"):
        bnn.from_draws(regression(), bnn.prior(regression(), x[:, :2]).sample(2)).calibrate(
            x[:, :2], y
        )


def test_sensitivity_of_a_linear_model_and_what_its_variances_cost():
    net, x = nn.Linear(4, 1), torch.randn(6, 4)
    net.weight.data = torch.tensor([[2.0, -0.5, 0.0, 1.0]])
    fit = bnn.from_moments(regression(net), net, {"bias": 1e-6})
    found = fit.sensitivity(pd.DataFrame(x.numpy(), columns=list("abc$")), tolerance=0.2, draws=2)
    assert_close(found.information, (net.weight.detach() ** 2 / 0.25).expand(6, 4))
    assert_close(found.importance[0], torch.tensor([4, 0.25, 0, 1]) / 5.25)
    assert found.variance[:, 2].isinf().all()
    noisy = fit.predict(x, method="single_pass", x_variance=found.variance.nan_to_num(posinf=0))
    assert_close(noisy.epistemic / (2 * 0.25), torch.full((6, 1), 0.2), rtol=1e-4, atol=0)
    (ax,) = found.plot().axes
    assert [label.get_text() for label in ax.get_yticklabels()] == ["c", "b", r"\$", "a"]
    assert [bar.get_width() for bar in ax.patches] == pytest.approx([0, 1 / 21, 4 / 21, 16 / 21])


@pytest.mark.parametrize("kind", ["laplace", "draws", "ensemble"])
def test_a_sensitivity_map_finds_the_pixels_that_are_used(kind):
    class Corner(nn.Linear):
        def forward(self, image, scale):
            return super().forward(image[:, 0, :2, :2].flatten(1)) * scale

    model = bnn.BNN(Corner(4, 3), bnn.likelihoods.Categorical())
    x = {"image": torch.randn(20, 1, 5, 5), "scale": torch.ones(20, 1)}
    fit = bnn.laplace(model, x, torch.arange(20) % 3)
    fit = bnn.from_draws(model, fit.sample(4, seed=0)) if kind == "draws" else fit
    fit = bnn.ensemble([fit, fit]) if kind == "ensemble" else fit
    with pytest.raises(ValueError, match="with input="):
        fit.sensitivity(x)
    found = fit.sensitivity(x, input="image", draws=4, seed=0)
    assert_close(found.importance[..., :2, :2].sum((1, 2, 3)), torch.ones(20))
    shown = found.plot(rows=[3, 4]).axes[2].images[0].get_array()
    assert_close(
        torch.tensor(shown.data).float(),
        (found.importance[3, 0] / found.importance[3].max()).sqrt(),
    )
