import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import mlp, quick_fit, regression
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from scipy import stats
from torch import nn

import pyro_bnn as bnn
from pyro_bnn import priors


def latent_sites(model, *args):
    trace = pyro.poutine.trace(model).get_trace(*args)
    trace = pyro.poutine.util.prune_subsample_sites(trace)
    return {name: trace.nodes[name] for name in trace.stochastic_nodes if name != "y"}


def prior_scales(model, x):
    return {n: site["fn"].stddev.flatten()[0].item() for n, site in latent_sites(model, x).items()}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4)
        self.first = self.again = nn.Linear(4, 4)
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.again(self.first(self.embedding(tokens)).tanh()))


def test_shared_tensors_are_one_site_with_one_value_and_one_kl():
    net, tokens = Tied(), torch.randint(7, (20,))
    model = bnn.BNN(net, bnn.likelihoods.Categorical(), prior=priors.Normal(1.0))
    fit = quick_fit(model, tokens, tokens, steps=1, lr=1e-12, engine="compiled")
    draw = {name: value[0] for name, value in fit.sample(1, seed=1).items()}
    assert list(draw) == ["embedding.weight", "first.weight", "first.bias"]
    by_hand = copy.deepcopy(net)
    by_hand.load_state_dict(draw, strict=False)
    torch.testing.assert_close(fit.functions(1, seed=1)[0](tokens), by_hand(tokens).softmax(-1))
    guide, unit = fit.guide, dist.Normal(0.0, 1.0)
    kl = [
        torch.distributions.kl_divergence(dist.Normal(guide.loc(n), guide.scale(n)), unit)
        for n in draw
    ]
    assert fit.history["kl"].iloc[0] == pytest.approx(sum(k.sum().item() for k in kl), rel=1e-4)


def test_the_users_module_and_earlier_draws_stay_as_they_were():
    net, x = mlp(2, 4, 1), torch.randn(10, 2)
    before = copy.deepcopy(net.state_dict())
    first, second = quick_fit(regression(net), x, x[:, 0]).functions(2, seed=0)
    kept = first(x)
    assert not torch.allclose(second(x), kept)
    assert torch.equal(first(x), kept)
    assert type(net) is nn.Sequential
    assert net.training
    assert all(
        type(p) is nn.Parameter and p.requires_grad and p.grad is None for p in net.parameters()
    )
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("key", "nearest"), [("0.wieght", "0.weight"), ("fc*.bias", "0.bias")])
def test_a_prior_key_that_matches_nothing_is_named_with_the_nearest(key, nearest):
    with pytest.raises(ValueError, match="matches no tensor") as error:
        regression(prior={key: priors.Normal()})
    assert repr(key) in str(error.value)
    assert repr(nearest) in str(error.value)


def test_names_beat_patterns_and_longer_patterns_beat_shorter():
    table = {"2.bias": priors.Normal(4.0), "*.bias": dist.Normal(0, 3.0), "*": priors.Normal(2.0)}
    scales = prior_scales(regression(prior=table), torch.zeros(1, 2))
    assert scales == {"0.weight": 2, "0.bias": 3, "2.weight": 2, "2.bias": 4}


def test_the_default_prior_is_scaled_by_fan_in():
    net = nn.Sequential(nn.Conv1d(4, 6, 4), nn.ConvTranspose1d(6, 2, 6), nn.LayerNorm([2, 6]))
    scales = prior_scales(regression(net), torch.zeros(1, 4, 4))
    assert list(scales.values()) == pytest.approx([1 / 4, 1, 1 / 6, 1, 1, 1])


@pytest.mark.parametrize(
    ("prior", "density"),
    [
        (priors.Normal(0.3, loc=1.0), stats.norm(1, 0.3).pdf),
        (priors.Laplace(), stats.laplace(0, 0.5).pdf),
        (priors.StudentT(2.0, df=3), stats.t(3, 0, 2).pdf),
        (
            priors.ScaleMixture(wide=2.0, narrow=0.1, weight=0.25),
            lambda w: 0.25 * stats.norm(0, 2).pdf(w) + 0.75 * stats.norm(0, 0.1).pdf(w),
        ),
        (torch.distributions.Cauchy(0.0, 2.0), stats.cauchy(0, 2).pdf),
        (dist.HalfNormal(1.0), stats.halfnorm().pdf),
    ],
)
def test_priors_have_their_density_and_fit_compiled(prior, density):
    model, x = regression(nn.Linear(4, 1, bias=False), prior=prior), torch.randn(9, 4)
    site = latent_sites(model, x)["weight"]
    expected = torch.tensor(density(site["value"].numpy())).log().sum()
    assert site["fn"].log_prob(site["value"]).item() == pytest.approx(expected.item(), abs=1e-4)
    assert quick_fit(model, x, x[:, 0], engine="compiled").history["loss"].notna().all()


def test_a_scale_mixture_draws_from_its_density():
    model = regression(
        nn.Linear(50, 40, bias=False), prior=priors.ScaleMixture(wide=1.0, weight=0.3)
    )
    draws = bnn.prior(model, torch.zeros(2, 50)).sample(2, seed=0)["weight"].flatten()
    test = stats.kstest(draws, lambda w: 0.3 * stats.norm.cdf(w) + 0.7 * stats.norm.cdf(w / 0.1))
    assert test.pvalue > 0.01


def test_a_hierarchical_prior_has_one_scale_a_layer():
    sites = latent_sites(regression(prior=priors.Hierarchical()), torch.zeros(1, 2))
    assert [name for name in sites if "scale" in name] == ["0.prior_scale", "2.prior_scale"]
    scale = sites["2.prior_scale"]["value"]
    torch.testing.assert_close(sites["2.weight"]["fn"].stddev, (scale / 2).expand(1, 4))
    torch.testing.assert_close(sites["2.bias"]["fn"].stddev, scale.expand(1))


def test_batch_norm_statistics_are_constants():
    net = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
    x = torch.randn(30, 2) + 3
    net(x)
    before = copy.deepcopy(net[1].state_dict())
    fit = quick_fit(regression(net), x, x[:, 0], particles=3, engine="compiled")
    assert not any("running" in name or "tracked" in name for name in fit.sample(1))
    together = fit.predict(x, draws=20, seed=0)
    torch.testing.assert_close(fit.predict(x[4:5], draws=20, seed=0).mean, together.mean[4:5])
    assert torch.equal(fit.predict(x, draws=20, seed=0).mean, together.mean)
    torch.testing.assert_close(net[1].state_dict(), before, rtol=0, atol=0)


class Adapted(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.backbone = mlp(3, width, 8).requires_grad_(False)
        self.down, self.up = nn.Linear(3, 2, bias=False), nn.Linear(2, 8, bias=False)
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.backbone(x) + self.up(self.down(x)))


@pytest.mark.parametrize("width", [5, 500])
def test_only_trainable_tensors_become_sites(width):
    net, x = Adapted(width), torch.randn(20, 3)
    frozen = copy.deepcopy(net.backbone.state_dict())
    fit = quick_fit(regression(net), x, x[:, 0], engine="compiled")
    draw = {name: value[0] for name, value in fit.sample(1, seed=0).items()}
    assert list(draw) == ["down.weight", "up.weight", "head.weight", "head.bias"]
    assert sum(p.numel() for p in fit.guide.parameters()) == 2 * (6 + 16 + 9)
    torch.testing.assert_close(net.backbone.state_dict(), frozen, rtol=0, atol=0)
    net.load_state_dict(draw, strict=False)
    torch.testing.assert_close(fit.functions(1, seed=0)[0](x), net(x))


def test_a_bnn_runs_under_stock_pyro():
    model, x = bnn.BNN(mlp(1, 4, 1), bnn.likelihoods.Gaussian()), torch.randn(40, 1)
    guide = AutoNormal(model)
    stock = SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    for _ in range(150):
        stock.step(x, x)
    draws = Predictive(model, guide=guide, num_samples=50)(x)["y"]
    assert (draws.mean(0) - x).abs().mean() < 0.3
    with pytest.raises(ValueError, match="vectorize_particles"):
        Predictive(model, num_samples=3, parallel=True)(x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bnn.BNN(mlp(2, 1), bnn.likelihoods.Gaussian), "must be an instance"),
        (lambda: regression(prior=priors.Normal), "must be an instance"),
        (lambda: regression(prior=dist.Normal(torch.zeros(3), 1)), r"has shape \(3,\)"),
        (lambda: regression(mlp(2, 1).requires_grad_(False)), "no trainable tensor"),
        (lambda: regression(nn.LazyLinear(1)), "lazy"),
        (lambda: regression(Adapted(2), prior={"backbone.*": priors.Normal()}), "only frozen"),
        (lambda: priors.Normal(-1.0), "scale must be positive"),
    ],
)
def test_bad_construction_names_its_cause(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
