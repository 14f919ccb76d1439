"""Scores for classifiers, against scikit-learn and brute force."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.text import Text
from sklearn import metrics
from sklearn.calibration import calibration_curve
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import pyro_bnn as bnn
from pyro_bnn import classification
from pyro_bnn.diagnostics import selective


def stating(probs, family=dist.Categorical):
    """A prediction of exactly these probabilities."""

    def model(x, y=None):
        pyro.sample("unused", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            stated = family(probs=x)
            pyro.sample("y", stated.to_event(len(stated.batch_shape) - 1), obs=y)

    return bnn.from_draws(model, {"unused": torch.zeros(1)}).predict(probs)


def calibrated(rows):
    probs = (2 * torch.randn(rows, 4)).softmax(-1)
    return probs, dist.Categorical(probs).sample()


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.low = nn.Conv2d(1, 6, 3, padding=1), nn.Conv2d(6, 6, 3, padding=1)
        self.up, self.out = nn.ConvTranspose2d(6, 6, 2, 2), nn.Conv2d(12, 3, 1)
        self.drop = nn.Dropout2d(0.1)

    def forward(self, x):
        skip = self.down(x).relu()
        low = self.drop(self.low(F.max_pool2d(skip, 2)).relu())
        return self.out(self.drop(torch.cat([skip, self.up(low)], 1)))


def segments(rows, ignored):
    labels = torch.randint(3, (rows, 3, 3)).repeat_interleave(2, 1).repeat_interleave(2, 2)
    x = labels[:, None] - 1 + 0.5 * torch.randn(rows, 1, 6, 6)
    return x, labels.masked_fill(torch.rand(labels.shape) < 0.2, ignored)


def assert_uncertainties(posterior, prediction, x):
    """Against the draws of the probabilities themselves."""
    draws = torch.stack([function(x) for function in posterior.functions(20, seed=0)])
    family = dist.Bernoulli if prediction.is_binary else dist.Categorical
    mean, entropy = draws.mean(0), family(probs=draws.mean(0)).entropy()
    centred = draws - mean
    within = (
        draws.square().diag_embed()
        if prediction.is_binary
        else draws[..., None] * draws[..., None, :]
    )
    expected = (
        mean,
        entropy,
        entropy - family(probs=draws).entropy().mean(0),
        (draws.diag_embed() - within).mean(0),
        (centred[..., None] * centred[..., None, :]).mean(0),
    )
    found = prediction.probs, prediction.entropy, prediction.mutual_information
    torch.testing.assert_close((*found, *prediction.covariances()), expected)
    assert prediction.mutual_information.mean() > 1e-3


@pytest.mark.parametrize("ignored", [255, 0])
def test_a_unet_is_scored_by_pixel(ignored):
    model = bnn.BNN(UNet(), bnn.likelihoods.Categorical(dim=1, ignore_index=ignored))
    fit = bnn.svi(
        model, bnn.guides.Dropout(model), *segments(30, ignored), steps=60, engine="eager", seed=0
    )
    x, y = segments(40, ignored)
    prediction, kept = fit.predict(x, draws=20, seed=0), y != ignored
    assert_uncertainties(fit, prediction, x)
    probs, labels = prediction.probs[kept], y[kept]
    accuracy = classification.accuracy(prediction, y).value
    assert accuracy == pytest.approx(metrics.accuracy_score(labels, probs.argmax(-1)))
    assert accuracy > 0.7
    brier = float((probs - F.one_hot(labels, 3)).square().sum(-1).mean())
    assert classification.brier_score(prediction, y).value == pytest.approx(brier, rel=1e-5)
    wanted = (1 - accuracy) / 2
    withheld = prediction.abstain(classification.threshold(prediction, y, error=wanted))
    wrong = (prediction.probs.argmax(-1) != y)[kept & ~withheld]
    assert withheld.shape == y.shape
    assert wanted - 2 / len(wrong) < wrong.double().mean() <= wanted
    expected = metrics.roc_auc_score(~kept.flatten(), prediction.entropy.flatten())
    assert classification.auroc(prediction, ~kept).value == pytest.approx(expected)
    loader = DataLoader(TensorDataset(x, y), batch_size=16, shuffle=True)
    by_loader = classification.brier_score(fit.predict(loader, draws=20, seed=0), loader)
    assert by_loader.value == pytest.approx(brier, rel=1e-5)
    row = bnn.compare({"fit": fit}, test=(x, y), draws=20, seed=0).table.iloc[0]
    assert (row.brier_score, row.accuracy) == pytest.approx((brier, accuracy), rel=1e-5)
    assert row.risk_area == pytest.approx(classification.risk_coverage(prediction, y).area)


def test_a_multi_label_cnn_is_scored_by_label():
    y = torch.randint(2, (160, 3)).float()
    x = y[..., None, None] + 2 * torch.randn(160, 3, 4, 4)
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3))
    model = bnn.BNN(net, bnn.likelihoods.Bernoulli())
    guide = bnn.guides.MeanField(model, init_scale=0.05)
    fit = bnn.svi(model, guide, x[:100], y[:100], steps=60, engine="eager", seed=0)
    x, y = x[100:], y[100:]
    prediction, strange = (fit.predict(each, draws=20, seed=0) for each in (x, 0.1 * x + 0.5))
    assert_uncertainties(fit, prediction, x)
    probs, labels = prediction.probs.flatten().double().numpy(), y.flatten().numpy()
    brier = metrics.brier_score_loss(labels, probs)
    assert classification.brier_score(prediction, y).value == pytest.approx(brier)
    assert brier < 0.2
    came, stated = calibration_curve(labels, probs, n_bins=5)
    counts = np.histogram(probs, np.linspace(0, 1, 6))[0]
    error = abs(came - stated) @ counts[counts > 0] / len(probs)
    assert classification.calibration_error(prediction, y, bins=5).value == pytest.approx(error)
    for score, read in {
        "entropy": lambda each: each.entropy,
        "mutual_information": lambda each: each.mutual_information,
        "confidence": lambda each: -(each.probs.double() - 0.5).abs(),
    }.items():
        values = torch.cat([read(prediction), read(strange)])
        outside = (torch.arange(120) >= 60)[:, None].expand(120, 3)
        by_row = classification.auroc(prediction, strange, score=score)
        assert by_row.value == pytest.approx(metrics.roc_auc_score(outside[:, 0], values.mean(1)))
        by_label = classification.auroc(prediction, strange, score=score, per_element=True)
        expected = metrics.roc_auc_score(outside.flatten(), values.flatten())
        assert by_label.value == pytest.approx(expected, abs=1e-4)
    report = bnn.compare({"fit": fit}, test=(x, y), ood=0.1 * x + 0.5, draws=20, seed=0)
    assert report.table.ood_auroc["fit"] == pytest.approx(
        classification.auroc(prediction, strange).value
    )
    assert [len(ax.patches) for ax in report.plot("uncertainty").axes] == [3, 3]


@given(
    st.lists(st.tuples(st.integers(0, 20), st.booleans()), min_size=2, max_size=25),
    st.floats(0, 0.6),
)
def test_the_threshold_is_the_best_that_abstain_allows(cases, error):
    probs, y = torch.tensor(cases, dtype=torch.float32).T
    prediction = stating(probs / 20, dist.Bernoulli)
    wrong = ((prediction.probs > 0.5) != y).double()
    levels = torch.maximum(prediction.probs, 1 - prediction.probs)
    answers = [wrong[~prediction.abstain(float(level))] for level in levels]
    curve = classification.risk_coverage(prediction, y)
    assert curve.area == pytest.approx(np.mean([float(each.mean()) for each in answers]))
    for each in answers:
        assert curve.risk_at(len(each) / len(y)) == pytest.approx(float(each.mean()))
    allowed = [len(each) for each in answers if each.mean() <= error]
    if allowed:
        assert (~prediction.abstain(curve.threshold_for(error))).sum() == max(allowed)
    else:
        with pytest.raises(ValueError, match="no threshold brings the error down"):
            curve.threshold_for(error)


def test_a_threshold_from_validation_rows_holds_on_new_ones():
    (probs, y), (new, new_y) = calibrated(20_000), calibrated(20_000)
    answered = ~stating(new).abstain(classification.threshold(stating(probs), y, error=0.1))
    assert float((new.argmax(-1) != new_y)[answered].float().mean()) == pytest.approx(
        0.1, abs=0.015
    )
    one_hot = stating(probs, dist.OneHotCategorical), F.one_hot(y).float()
    assert classification.brier_score(*one_hot) == pytest.approx(
        classification.brier_score(stating(probs), y.numpy())
    )


@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=20),
    st.lists(st.integers(0, 6), min_size=1, max_size=20),
)
def test_the_auroc_counts_ties_as_scikit_learn_does(inside, outside):
    found = selective.auroc_between(np.array(inside)[:, None], np.array(outside)[:, None])
    labels = [0] * len(inside) + [1] * len(outside)
    assert found.value == pytest.approx(metrics.roc_auc_score(labels, inside + outside))


def test_the_aurocs_error_is_its_spread_where_a_rows_elements_move_together():
    def one(generator):
        inside, outside = generator.normal(size=(2, 60, 1)) + 0.3 * generator.normal(
            size=(2, 60, 5)
        )
        return selective.auroc_between(inside, outside[:30] + 1)[:2]

    values, errors = np.array([one(np.random.default_rng(seed)) for seed in range(400)]).T
    assert errors.mean() == pytest.approx(values.std(), rel=0.1)


def test_the_plots_show_the_numbers_and_keep_names_as_text(tmp_path):
    probs, y = calibrated(300)
    named = {r"_$\bad$": stating(probs), "sharp": stating((3 * probs.log()).softmax(-1))}
    figures = [
        bnn.plots.reliability(named, y),
        bnn.plots.risk_coverage(named, y),
        bnn.plots.uncertainty_histogram(named, y, ood=named, score="confidence"),
    ]
    for figure in figures:
        figure.savefig(tmp_path / "plot.png", dpi=30)
        assert r"_\$\bad\$" in [text.get_text() for text in figure.findobj(Text)]
    right, confidence = probs.argmax(-1) == y, probs.amax(-1)
    came, stated = calibration_curve(right, confidence, n_bins=10)
    assert figures[0].axes[0].lines[0].get_xydata()[-5:] == pytest.approx(np.c_[stated, came][-5:])
    risks = (~right)[confidence.argsort(descending=True)].cumsum(0) / torch.arange(1, 301)
    assert figures[1].axes[0].lines[0].get_ydata() == pytest.approx(risks.numpy())
    shares, edges, _ = figures[2].axes[0].patches[1].get_data()
    counts = np.histogram((1 - confidence)[~right], edges)[0]
    assert shares == pytest.approx(counts / int((~right).sum()))
    ((_, top),) = {ax.get_ylim() for ax in figures[2].axes}
    assert top > max(bars.get_data()[0].max() for ax in figures[2].axes for bars in ax.patches)


def test_bad_input_is_named(linear, labels):
    probs, y = calibrated(10)
    prediction, numbers = stating(probs), linear.exact(10)
    fit = labels(lambda x: dist.Categorical(x[:, [0, 1, 2, 3]]), probs, y)
    model = bnn.BNN(nn.Linear(4, 4), bnn.likelihoods.Categorical(ignore_index=9))
    masking = bnn.prior(model, probs).predict(probs, draws=2)
    for call, kind, message in [
        (lambda: classification.accuracy(probs, y), TypeError, "must be a Prediction"),
        (lambda: classification.accuracy(prediction, None), TypeError, "needs the targets"),
        (lambda: classification.accuracy(prediction, y[:4]), ValueError, r"shape \(4,\)"),
        (lambda: classification.accuracy(prediction, y + 4), ValueError, "cannot produce"),
        (lambda: classification.accuracy(masking, 0 * y + 9), ValueError, "every target is masked"),
        (lambda: classification.threshold(prediction, y, error=5), ValueError, "between 0 and 1"),
        (lambda: classification.calibration_error(prediction, y, bins=0), ValueError, "bins"),
        (lambda: classification.auroc(prediction, probs), ValueError, "boolean mask"),
        (lambda: classification.auroc(prediction, y < 0), ValueError, "both inside and outside"),
        (lambda: classification.auroc(prediction, prediction, score="x"), ValueError, "one of"),
        (lambda: bnn.plots.reliability(numbers.predict(linear.test[0]), y), ValueError, "classes"),
        (lambda: bnn.plots.risk_coverage({}, y), ValueError, "empty"),
        (lambda: bnn.compare({"a": fit}, ood=probs), ValueError, "pass test="),
        (lambda: bnn.compare({"a": fit}, test=(probs, y), ood=y), ValueError, "'a' cannot predict"),
        (lambda: bnn.compare({"a": numbers}, test=linear.test, ood=y), ValueError, "a classifier"),
    ]:
        with pytest.raises(kind, match=message):
            call()
