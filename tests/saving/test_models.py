"""Models and guides that made-up rows could get wrong."""

import copy
import runpy
from functools import partial
from types import SimpleNamespace

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import saved_kinds as kinds
import torch
from cases import ROOT, mlp, quick_fit, regression
from pyro.infer import autoguide
from pyro.infer.reparam import LocScaleReparam
from saved_kinds import NEW, X, Y
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_bnn as bnn
from pyro_bnn.model.devices import device_of, model_on
from pyro_bnn.posterior.saving.guides import PYROS

pytestmark = pytest.mark.filterwarnings("error:save")


@pytest.fixture
def again(tmp_path):
    def again(fit, model, x=NEW, *, site=None, **options):
        """The fit, loaded and shown to be the same."""
        state = torch.get_rng_state()
        fit.save(tmp_path / "fit")
        with pyro.get_param_store().scope():
            loaded = bnn.load(tmp_path / "fit", model, **options)
            assert not list(pyro.get_param_store())
        assert torch.equal(torch.get_rng_state(), state)
        found = [
            (each.sample(3, seed=0), each.predict(x, site=site, draws=3, seed=0).mean, each.params)
            for each in (fit, loaded)
        ]
        torch.testing.assert_close(*found, rtol=0, atol=0)
        return loaded

    return again


@pytest.mark.parametrize("family", sorted(PYROS.keys() - {"AutoGuideList"}))
def test_each_of_pyros_guides_is_rebuilt(again, family):
    options = {
        "AutoIAFNormal": {"hidden_dim": [7], "num_transforms": 2},
        "AutoHierarchicalNormalMessenger": {"hierarchical_sites": ["w"]},
    }.get(family, {})
    guide = getattr(autoguide, family)(kinds.line, **options)
    again(quick_fit(kinds.line, X, Y, guide, lr=0.1), kinds.line)


def test_a_guide_of_ones_own_may_be_a_family_or_an_inner_guide(again):
    low_rank = partial(runpy.run_path(str(ROOT / "guides/low_rank.py"))["LowRank"], rank=2)
    for family in (low_rank, partial(bnn.guides.Collapsed, inner=low_rank)):
        model, other = kinds.network(), kinds.network()
        fit = quick_fit(model, X, Y, family(model))
        again(fit, other, guide=family(other))
        assert kinds.answers(fit.to("cpu")) == kinds.answers(fit)
    with pytest.raises(ValueError, match=r"'factor'.*\(14, 2\)|site '_LowRank"):
        again(quick_fit(model, X, Y, low_rank(model)), model, guide=low_rank(model, rank=3))
    fit = quick_fit(model, X, Y, bnn.guides.Collapsed(model, inner=autoguide.AutoNormal))
    again(fit, other)


def test_sites_may_follow_the_range_or_the_groups_of_the_rows(again):
    def model(inputs, y=None):
        group, x = inputs["group"], inputs["x"]
        change = pyro.sample("change", dist.Uniform(x.min(), x.max()))
        with pyro.plate("groups", int(group.max()) + 1):
            effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(effect[group] + change, inputs["noise"]), obs=y)

    x = ({"group": torch.arange(12) % 5, "x": X[:, 0], "noise": 0.5},)
    again(quick_fit(model, x, Y), model, x)


def test_latents_of_rows_are_kept_for_them_and_redrawn_for_others(again):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            shift = pyro.sample("shift", dist.Normal(0.0, 0.3))
            pyro.sample("y", dist.Normal(w * x[:, 0] + shift, 0.5), obs=y)

    for family in (bnn.guides.MeanField, autoguide.AutoNormal):
        fit = quick_fit(model, X, Y, family(model))
        loaded = again(fit, model, -X)
        assert torch.equal(*(each.functions(1, seed=0)[0](X) for each in (fit, loaded)))


def test_a_guide_that_reads_the_rows_keeps_them_and_says_so(again):
    def amortised(x, y=None):
        pyro.sample("w", dist.Normal(pyro.param("gain", torch.ones(())) * y @ x, 0.1).to_event(1))
        pyro.sample("scale", dist.LogNormal(0.0, 0.1))

    with pytest.warns(UserWarning, match="holds training rows, because the draws depend"):
        again(quick_fit(kinds.line, X, Y, amortised), kinds.line, guide=amortised)


def test_a_deterministic_site_is_kept_unless_it_reads_the_rows(tmp_path):
    @pyro.poutine.reparam(config={"w": LocScaleReparam(0.0)})
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(1.0, 2.0))
        pyro.deterministic("average", (w * x).mean())
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(w * x[:, 0], 0.5), obs=y)

    fit = quick_fit(model, X, Y)
    fit.save(tmp_path / "fit")
    expected = fit.sample(3, seed=0)
    del expected["average"]
    torch.testing.assert_close(bnn.load(tmp_path / "fit", model).sample(3, seed=0), expected)


@pytest.mark.parametrize("family", [dist.OneHotCategorical, dist.Categorical, dist.Bernoulli])
def test_made_up_targets_lie_in_their_support(again, family):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2, 3]).to_event(2))
        pyro.sample("y", family(logits=x @ w).to_event(), obs=y)

    again(quick_fit(model, X, family(logits=torch.zeros(12, 3)).sample()), model)


def test_several_observed_sites_keep_their_names(again):
    def model(x, a=None, b=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("a", dist.Normal(w * x, 1.0), obs=a)
            pyro.sample("b", dist.Bernoulli(logits=w * x), obs=b)

    targets = {"a": Y, "b": (Y > 0).float()}
    fit = quick_fit(model, Y, targets)
    loaded = again(fit, model, Y, site="a")
    assert torch.equal(*(each.log_prob(Y, targets, draws=3, seed=0) for each in (fit, loaded)))
    with pytest.raises(ValueError, match="choose the site"):
        loaded.functions(1)


def test_a_frames_columns_are_remembered(again):
    frame = pd.DataFrame(X.numpy(), columns=["a", 7])
    fit = quick_fit(regression(), frame, Y)
    for options in ({}, {"data": (X, Y)}):
        with pytest.raises(ValueError, match=r"\(7, 'a'\).*\('a', 7\)"):
            again(fit, regression(), frame, **options).predict(frame[[7, "a"]])


def test_a_loader_with_tokens_and_masks(again):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 3)

        def forward(self, tokens, mask):
            return self.head((self.embed(tokens) * mask[..., None]).sum(1) / mask.sum(1, True))

    def make():
        return bnn.BNN(Pooled(), bnn.likelihoods.Categorical(ignore_index=-100))

    x = torch.randint(9, (40, 6)), torch.arange(6) <= torch.randint(6, (40, 1))
    y = torch.randint(3, (40,)).index_fill(0, torch.tensor([2]), -100)
    loader = DataLoader(TensorDataset(*x, y), 16, shuffle=True)
    fit = quick_fit(make(), loader)
    again(fit, make(), x)
    assert again(fit, make(), x, data=(x, y)).log_likelihood(draws=2).shape == (1, 2, 40)


def test_running_statistics_are_saved_and_the_users_are_left_alone(again):
    def make():
        net = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2))

        def model(x, y=None):
            kinds.line(pyro.module("net", net)(x), y)

        return net, model

    (net, model), (new_net, new_model) = make(), make()
    fit, before = quick_fit(model, X + 3, Y), copy.deepcopy(new_net.state_dict())
    net.eval(), new_net.eval()
    again(fit, new_model)
    torch.testing.assert_close(new_net.state_dict(), before, rtol=0, atol=0)


def test_parameters_that_were_trained_elsewhere_come_from_the_file(again):
    def make():
        net = nn.Linear(2, 2)

        def model(x, y=None):
            kinds.line(pyro.module("net", net)(x) * pyro.param("gain"), y)

        return model

    model = make()
    pyro.param("gain", torch.tensor(3.0), constraint=dist.constraints.positive)
    model(X, Y)
    for data in (None, (X, Y)):
        fit = bnn.from_draws(model, {"w": torch.randn(3, 2), "scale": torch.ones(3)}, data=data)
        loaded = again(fit, make())
        assert torch.equal(*(each.functions(1, seed=0)[0](X) for each in (fit, loaded)))


def test_an_argument_that_no_file_can_hold_is_asked_for(again):
    def model(x, settings, y=None):
        kinds.line(x * settings.gain, y)

    x = X, SimpleNamespace(gain=2.0)
    fit = quick_fit(model, x, Y)
    with pytest.raises(ValueError, match=r"cannot hold.*pass data="):
        again(fit, model, x)
    again(fit, model, x, data=(x, Y))


def test_an_ensembles_members_may_each_have_their_own_model_and_rows(tmp_path):
    models = [regression(mlp(2, width, 1)) for width in (2, 3)]
    rows = [(X[:6], Y[:6]), (X[6:], Y[6:])]
    mixed = bnn.ensemble(quick_fit(model, *own) for model, own in zip(models, rows, strict=True))
    mixed.save(tmp_path / "fit")
    assert kinds.answers(bnn.load(tmp_path / "fit", models, data=rows)) == kinds.answers(mixed)
    with pytest.raises(ValueError, match=r"member 1: the site '0\.weight'"):
        bnn.load(tmp_path / "fit", models[0])
    with pytest.raises(ValueError, match="a list of 4, but the ensemble has 2"):
        bnn.load(tmp_path / "fit", models * 2)


def test_a_network_moves_to_another_device_with_its_priors():
    model = regression(prior={"0.*": dist.Laplace(0.0, 1.0)})
    moved = model_on(pyro.poutine.scale(model, 0.5), torch.device("meta"))
    with pyro.validation_enabled(False):
        assert moved(X.to("meta")).is_meta
    assert (device_of(moved, None).type, model(X).device.type) == ("meta", "cpu")
