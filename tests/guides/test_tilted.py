import math
from itertools import pairwise

import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import mlp, quick_fit
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch import nn
from torch.distributions import kl_divergence

import pyro_bnn as bnn
from pyro_bnn.guides import MeanField, Tilted


def he(net):
    for layer in net.modules():
        if isinstance(layer, nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
    return net


def untrained(model, guide, x, y):
    guide(x, y)
    return bnn.from_guide(model, guide, data=(x, y))


def one_layer(seed=0, spread=0.3):
    torch.manual_seed(seed)
    net = nn.Linear(6, 3, bias=False)
    net.weight.data = spread * torch.randn(3, 6)
    model = bnn.BNN(net, bnn.likelihoods.Gaussian(1.0), prior=bnn.priors.Normal(2.0))
    return net.weight.detach(), model, torch.randn(8, 6), torch.randn(8, 3)


@given(st.floats(0.05, 2), st.floats(0.05, 1.5), st.integers(0, 99))
def test_the_rules_give_the_product_of_the_guide_and_their_prior(scale, spread, seed):
    loc, model, x, y = one_layer(seed, spread)
    v, moment = 6 * scale**2, loc.square().sum(1)
    room = torch.maximum(2 - moment, 0.2 * moment)
    published = (2 - (1 - 1 / math.pi) * loc.sum(1).square()).abs()
    priors = {
        "second_moment": torch.where(v > room, room * v / (v - room) / 6, math.inf),
        "published": (published * v / (v - published)).abs() / 6,
    }
    for tilt, prior in priors.items():
        guide = Tilted(model, tilt=tilt, combined=False, init_scale=scale)
        guide(x, y)
        expected = (1 / (scale**-2 + 1 / prior))[:, None].expand(3, 6)
        torch.testing.assert_close(guide.scale("weight") ** 2, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("combined", [False, True])
def test_it_trains_against_the_tilting_prior_and_is_scored_against_the_models(combined):
    loc, model, x, y = one_layer()
    guide = Tilted(model, tilt=dist.Normal(0.5, 0.4), combined=combined, init_scale=0.3)
    fit = untrained(model, guide, x, y)
    precision = 0.4**-2 + combined / 2**2
    drawn = dist.Normal(loc, (0.3**-2 + precision) ** -0.5)
    tilting = dist.Normal(0.5 * 0.4**-2 / precision, precision**-0.5)
    noise = x.square().sum() * 3 * drawn.variance[0, 0] / 2
    error = noise - dist.Normal(x @ loc.T, 1.0).log_prob(y).sum()
    stock = torch.stack([guide.loss(model, guide, x, y) for _ in range(300)]).detach()
    for estimate, prior in [
        (fit.training_objective(seed=0), tilting),
        (bnn.Estimate.of_mean(stock), tilting),
        (fit.free_energy(seed=0), dist.Normal(0.0, 2.0)),
    ]:
        exact = error + kl_divergence(drawn, prior).sum()
        assert abs(estimate.value - exact) < 4 * estimate.stderr < 1.5


def test_it_finds_layers_however_they_are_written():
    shapes = {"conv": (4, 2, 3), "conv_bias": (4,), "up": (4, 5, 2), "right": (5, 6)}
    shapes |= {"bias": (1, 6), "flipped": (7, 6), "left": (3, 7), "vector": (3,), "gain": (7,)}

    def model(x, y=None):
        w = {
            n: pyro.sample(n, dist.Normal(0.0, 1.0).expand(s).to_event()) for n, s in shapes.items()
        }
        h = nn.functional.conv1d(x, w["conv"], bias=w["conv_bias"])
        h = nn.functional.conv_transpose1d(h, w["up"]).mean(-1)
        h = (w["bias"] + h @ w["right"]) @ w["flipped"].T * w["gain"]
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal((w["left"] @ h.T).T @ w["vector"], 1.0), obs=y)

    guide = quick_fit(model, torch.randn(9, 2, 5), torch.randn(9), Tilted(model)).guide
    assert {name: (layer.weight, layer.unit_axis) for name, layer in guide.layers.items()} == {
        "conv": ("conv", 0),
        "conv_bias": ("conv", 0),
        "up": ("up", 1),
        "right": ("right", 1),
        "bias": ("right", 1),
        "flipped": ("flipped", 0),
        "left": ("left", 0),
        "vector": ("vector", None),
    }


@pytest.mark.parametrize("options", [{}, {"groups": 4}, {"stride": 2}, {"groups": 2, "stride": 2}])
def test_a_transposed_convolutions_units_are_its_channels(options):
    model = bnn.BNN(nn.ConvTranspose1d(8, 12, 2, **options), bnn.likelihoods.Gaussian(1.0))
    x = torch.randn(30, 8, 40)
    y = model(x)
    fit = untrained(model, Tilted(model, combined=False, init_scale=3.0), x, y)
    (row,) = bnn.signal_propagation(fit, x, seed=0).itertuples()
    assert fit.guide.layers.keys() == {"weight", "bias"}
    assert row.measured == pytest.approx(row.predicted, rel=0.1)
    assert 1.8 < row.measured < 3


def test_a_learned_prior_scale_does_not_cap_the_spread():
    def model(x, y=None):
        scale = pyro.param("scale", torch.tensor(0.1), dist.constraints.positive)
        w = pyro.sample("w", dist.Normal(0.0, scale).expand([1, 2]).to_event(2))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(x @ w.squeeze(0), 0.5), obs=y)

    x = torch.randn(100, 2) * torch.tensor([1.0, 0.0])
    guide = Tilted(model, tilt=None)
    fit = bnn.svi(model, guide, x, x[:, 0] + 0.5 * torch.randn(100), steps=4000, seed=0)
    assert fit.guide.layers["w"].unit_axis is None
    assert fit.guide.scale("w")[0, 1] > 0.5


def test_the_published_rule_does_not_collapse():
    x = torch.randn(50, 3)
    model = bnn.BNN(mlp(3, 16, 1, activation=nn.ReLU), bnn.likelihoods.Gaussian(1.0))
    guide = Tilted(model, tilt="published")
    fit = bnn.svi(model, guide, x, x[:, :1] + torch.randn(50, 1), steps=4000, seed=0)
    assert fit.predict(x, draws=100, seed=0).epistemic.mean() > 0.01


def test_without_a_layer_a_rule_is_refused_and_a_fixed_tilt_acts():
    def model(x, y=None):
        pyro.sample("y", dist.Normal(pyro.sample("w", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    data = None, {"y": torch.zeros(())}
    with pytest.raises(ValueError, match="has none"):
        quick_fit(model, *data, Tilted(model))
    assert quick_fit(model, *data, Tilted(model, tilt=0.01)).guide.scale("w") < 0.01


def test_the_signal_keeps_its_size_where_mean_fields_explodes():
    model = bnn.BNN(he(mlp(*[100] * 11, activation=nn.ReLU)), bnn.likelihoods.Gaussian(1.0))
    x, y = torch.randn(50, 100), torch.randn(50, 100)
    fits = {
        g.__name__: untrained(model, g(model, init_scale=0.3), x, y) for g in (MeanField, Tilted)
    }
    free, tilted = (bnn.signal_propagation(fit, x, seed=0) for fit in fits.values())
    assert list(free.index) == [f"{2 * i}.weight" for i in range(10)]
    for before, after in pairwise(free["predicted"]):
        assert after / before == pytest.approx((2 + 100 * 0.3**2) / 2, rel=0.05)
    assert tilted["measured"].between(0.5, 8).all()
    for table in (free, tilted):
        assert (table["measured"] / table["predicted"]).between(0.3, 3).all()
    assert len(bnn.plots.signal(fits, x, draws=2).axes[0].lines) == 4


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(16, 24, batch_first=True), nn.Linear(24, 10)

    def forward(self, x):
        return self.out(self.lstm(x.reshape(-1, 4, 16))[0][:, -1])


@pytest.fixture(scope="module")
def digits():
    x, y = map(torch.as_tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    x, y = (x[order].float() - 5) / 6, y[order]
    return x[:1200], y[:1200], x[1200:], y[1200:]


@pytest.mark.parametrize(
    ("make", "steps"), [(lambda: mlp(64, 32, 10, activation=nn.ReLU), None), (Reader, 8000)]
)
def test_fits_are_within_five_points_of_the_plain_network(digits, make, steps):
    x, y, test_x, test_y = digits
    net = make()
    model, adam = (
        bnn.BNN(net, bnn.likelihoods.Categorical()),
        torch.optim.Adam(net.parameters(), 0.02),
    )
    for _ in range(150):
        adam.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        adam.step()
    plain = (net(test_x).argmax(1) == test_y).float().mean()
    for family in (MeanField, Tilted):
        fit = bnn.svi(model, family(model), x, y, steps=steps, batch_size=100, seed=0)
        accuracy = bnn.classification.accuracy(fit.predict(test_x, draws=100, seed=0), test_y)
        assert accuracy.value > plain - 0.05
        history = fit.history
        assert (history["fit"] + history["kl"] - history["loss"]).abs().max() < 0.1


def test_it_trains_a_deep_network_where_mean_field_cannot(digits):
    x, y, test_x, test_y = digits
    model = bnn.BNN(he(mlp(*[64] * 9, 10, activation=nn.ReLU)), bnn.likelihoods.Categorical())
    accuracies = []
    for family in (MeanField, Tilted):
        guide = family(model, init_scale=0.5)
        fit = bnn.svi(model, guide, x, y, steps=150, batch_size=64, engine="eager", seed=0)
        accuracies.append((fit.predict(test_x, draws=20).probs.argmax(1) == test_y).float().mean())
    assert accuracies[0] < 0.3 < 0.8 < accuracies[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tilt": "stable"}, "'stable'"),
        ({"tilt": 0}, "positive"),
        ({"tilt": None, "combined": False}, "no prior"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Tilted(one_layer()[1], **options)
