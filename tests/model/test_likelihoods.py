import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import mlp, quick_fit, regression
from scipy import stats
from torch import nn
from torch.nn import functional as F

import pyro_bnn as bnn
from pyro_bnn import likelihoods as lk


def log_prob(likelihood, output, y):
    return pyro.poutine.trace(likelihood).get_trace(output, y).log_prob_sum().item()


def test_each_likelihood_scores_dense_outputs_as_scipy_does():
    out, y = torch.randn(5, 4, 3), torch.randn(5, 4, 3)
    bits, counts = torch.randint(2, (5, 4, 3)), torch.randint(6, (5, 4, 3))
    spread = F.softplus(out[:, 2:]) + 1e-4
    for likelihood, target, expected in [
        (lk.Gaussian(0.3), y, stats.norm(out, 0.3).logpdf(y)),
        (lk.StudentT(0.3, df=5), y, stats.t(5, out, 0.3).logpdf(y)),
        (lk.Heteroscedastic(dim=1), y[:, :2], stats.norm(out[:, :2], spread).logpdf(y[:, :2])),
        (lk.Bernoulli(), bits, stats.bernoulli(out.sigmoid()).logpmf(bits)),
        (lk.Poisson(), counts, stats.poisson(out.exp()).logpmf(counts)),
    ]:
        assert log_prob(likelihood, out, target) == pytest.approx(expected.sum(), rel=1e-5)


def test_categorical_is_cross_entropy_with_dim_and_ignore_index():
    logits, labels = torch.randn(5, 3, 4, 4), torch.randint(3, (5, 4, 4))
    labels[:, 0] = -100
    expected = -F.cross_entropy(logits, labels, reduction="sum").item()
    likelihood = lk.Categorical(dim=1, ignore_index=-100)
    assert log_prob(likelihood, logits, labels) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("likelihood", "outputs", "y"),
    [
        (lk.Gaussian(), 2, torch.linspace(-1, 1, 60).reshape(30, 2)),
        (lk.Gaussian(dist.HalfNormal(torch.ones(2))), 2, torch.zeros(30, 2) + 0.3),
        (lk.StudentT(), 1, torch.linspace(-1, 1, 30)),
        (lk.Heteroscedastic(), 2, torch.linspace(-1, 1, 30)),
        (lk.Categorical(ignore_index=2), 2, torch.arange(30) % 3),
        (lk.Bernoulli(), 1, torch.arange(30) % 2 == 0),
        (lk.Poisson(), 1, torch.arange(30) % 5),
    ],
)
def test_each_likelihood_fits_compiled_and_predicts(likelihood, outputs, y):
    x = torch.randn(30, 2)
    model = bnn.BNN(mlp(2, 4, outputs), likelihood)
    fit = quick_fit(model, x, y, steps=200, batch_size=10, engine="compiled")
    assert fit.history["loss"].iloc[-50:].mean() < fit.history["loss"].iloc[:10].mean()
    prediction = fit.predict(x, draws=20, seed=0)
    assert prediction.epistemic.shape == prediction.aleatoric.shape == prediction.mean.shape
    assert prediction.log_prob(y).isfinite().sum() == 30


@pytest.mark.parametrize("flat_output", [False, True])
def test_axes_of_size_one_change_nothing(flat_output):
    net, x, y = mlp(2, 4, 1), torch.randn(20, 2), torch.randn(20)
    model = regression(nn.Sequential(*net, nn.Flatten(0)) if flat_output else net)
    losses = [quick_fit(model, x, target).history["loss"].tolist() for target in (y, y[:, None])]
    assert losses[0] == losses[1]


def test_other_mismatches_name_both_shapes():
    with pytest.raises(ValueError, match=r"\(20, 2\).*\(20, 1\)"):
        quick_fit(regression(), torch.randn(20, 2), torch.randn(20, 2))
    with pytest.raises(ValueError, match=r"\(19,\).*\(20, 1\)"):
        quick_fit(regression(), torch.randn(20, 2), torch.randn(19))


@pytest.mark.parametrize(
    ("likelihood", "bad"), [(lk.Categorical(), -1), (lk.Categorical(), 3), (lk.Categorical(), 0.5)]
)
def test_an_impossible_label_in_any_row_is_refused(likelihood, bad):
    y = torch.zeros(500, dtype=torch.tensor(bad).dtype)
    y[-1] = bad
    with pytest.raises(ValueError, match=f"'y' observes {bad}"):
        quick_fit(bnn.BNN(mlp(2, 3), likelihood), torch.randn(500, 2), y, batch_size=8)


class Structured(nn.Linear):
    def forward(self, x):
        return {"hidden": x, "logits": super().forward(x)}


def test_output_picks_a_field_and_a_missing_choice_lists_them():
    x, y = torch.randn(20, 2), torch.randint(3, (20,))
    fit = quick_fit(bnn.BNN(Structured(2, 3), lk.Categorical(output="logits")), x, y)
    assert fit.predict(x, draws=5).probs.shape == (20, 3)
    for output in (None, "logit"):
        with pytest.raises((TypeError, ValueError), match="'hidden', 'logits'"):
            quick_fit(bnn.BNN(Structured(2, 3), lk.Categorical(output=output)), x, y)


def test_a_users_own_likelihood_may_draw_sites():
    class Robust(lk.Likelihood):
        def distribution(self, output):
            return dist.Laplace(output, pyro.sample("spread", dist.Exponential(1.0)))

    x = torch.randn(400, 1)
    y = 2 * x + dist.Laplace(0.0, 0.3).sample((400, 1))
    model = bnn.BNN(nn.Linear(1, 1), Robust())
    fit = bnn.svi(model, bnn.guides.MeanField(model), x, y, seed=0)
    assert fit.sample(200, seed=0)["spread"].mean() == pytest.approx(0.3, abs=0.04)
