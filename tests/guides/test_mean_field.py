import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import mlp, quick_fit, regression
from torch import nn

import pyro_bnn as bnn
from pyro_bnn.guides import MeanField
from pyro_bnn.model.sites import run
from pyro_bnn.objectives.elbo import run_guide
from pyro_bnn.posterior.vectorise import map_draws


class Repeated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.Linear(3, 3), nn.Linear(3, 1)

    def forward(self, x):
        for _ in range(5):
            x = self.layer(x).tanh()
        return self.head(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(1, 4, batch_first=True), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.gru(x[..., None])[0][:, -1])


class PerToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.Linear(1, 4), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.layer(x.reshape(-1, 1)).reshape(len(x), 3, 4).sum(1))


class AlsoRead(nn.Linear):
    def forward(self, x):
        return super().forward(x) + self.weight.sum()


def in_place_relu():
    return nn.ReLU(inplace=True)


@pytest.mark.parametrize(
    ("make", "local"),
    [
        (lambda: mlp(3, 6, 1, activation=in_place_relu), ("0.weight", "2.weight")),
        (Repeated, ("head.weight",)),
        (Recurrent, ("head.weight",)),
        (PerToken, ("head.weight",)),
        (lambda: AlsoRead(3, 1), ()),
    ],
)
def test_local_reparameterisation_keeps_each_outputs_mean_and_variance(make, local):
    model, x = regression(make()), torch.randn(6, 3)
    guide = MeanField(model, init_scale=0.5, local_reparameterisation=True)
    fit = quick_fit(model, x, x[:, 0], guide, steps=1, lr=1e-9)
    guide, data = fit.guide, fit.dataset.data
    assert guide.local_sites == local

    def in_training(_):
        drawn = run_guide(guide, data)
        with guide.training_context(drawn):
            sites = run(model, data, {name: msg["value"] for name, msg in drawn.items()})
        return {"mean": sites["y"]["fn"].mean}

    with pyro.validation_enabled(False):
        means = map_draws(in_training, {}, 3000)["mean"]
    sampled = fit.predict(x, draws=3000, seed=0)
    assert ((means.mean(0) - sampled.mean) / sampled.epistemic.sqrt()).abs().max() < 0.1
    assert (means.var(0) / sampled.epistemic - 1).abs().max() < 0.2


def test_a_product_in_a_plain_model_is_local_unless_rows_share_its_result():
    def model(x, table, group, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        v = pyro.sample("v", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        pyro.sample("y", dist.Normal(x @ w + (table @ v)[group], 1.0).to_event(1), obs=y)

    x = torch.randn(8, 2), torch.randn(8, 2), torch.randint(8, (8,))
    guide = MeanField(model, local_reparameterisation=True)
    assert quick_fit(model, x, torch.randn(8), guide).guide.local_sites == ("w",)


def test_local_reparameterisation_lowers_the_losss_variance_but_not_its_mean():
    model, x = regression(nn.Linear(40, 1, bias=False)), torch.randn(30, 40)
    x[0] = 0
    losses = [
        quick_fit(
            model,
            x,
            x[:, 0],
            MeanField(model, init_scale=0.3, local_reparameterisation=local),
            steps=4000,
            lr=1e-12,
            engine="compiled",
        ).history["loss"]
        for local in (None, False)
    ]
    assert losses[0].mean() == pytest.approx(losses[1].mean(), rel=0.02)
    assert losses[0].std() < 0.85 * losses[1].std()


def test_it_starts_from_a_networks_weights():
    net, other, x = mlp(2, 4, 1), mlp(2, 4, 1), torch.randn(10, 2)
    model = regression(net)
    for init_loc, expected in [(None, net), (other, other)]:
        guide = MeanField(model, init_scale=1e-5, init_loc=init_loc)
        prediction = quick_fit(model, x, x[:, 0], guide, steps=1, lr=1e-9).predict(x, draws=9)
        torch.testing.assert_close(prediction.mean, expected(x).detach(), atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match=r"no site '0\.wieght'"):
        quick_fit(model, x, x[:, 0], MeanField(model, init_loc={"0.wieght": 0.0}))


def test_a_users_guide_needs_only_setup_and_draw():
    class SharedScale(bnn.guides.Guide):
        def setup(self, description):
            starts = [self.unconstrain(name, site.start) for name, site in self.sites.items()]
            self.locs, self.log_scale = nn.ParameterList(starts), nn.Parameter(torch.tensor(-2.0))

        def draw(self, *args, **kwargs):
            values = {}
            for name, loc in zip(self.sites, self.locs, strict=True):
                normal = dist.Normal(loc, self.log_scale.exp()).to_event()
                values[name] = self.emit(name, self.sample_auxiliary(name, normal))
            return values

    def model(y):
        scale = pyro.sample("scale", dist.LogNormal(1.0, 0.4))
        pyro.sample("y", dist.Normal(scale.log(), 0.3), obs=y)

    fit = bnn.svi(model, SharedScale(model), torch.tensor(0.0), engine="compiled", seed=0)
    evidence = dist.Normal(1.0, 0.5).log_prob(torch.tensor(0.0)).item()
    assert fit.free_energy(seed=0).value == pytest.approx(-evidence, abs=0.02)
