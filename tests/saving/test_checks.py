"""Loading into anything but what was saved is refused, with the cause."""

from functools import cache

import pyro
import pyro.distributions as dist
import pytest
import saved_kinds as kinds
import torch
from cases import mlp, quick_fit, regression
from hypothesis import given
from hypothesis import strategies as st
from saved_kinds import NEW, X, Y, network
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_bnn as bnn
from pyro_bnn import storage
from pyro_bnn.model.likelihoods import Gaussian, StudentT


@pytest.fixture(scope="module")
def path_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")

    @cache
    def path_of(name):
        kinds.fit(name).save(folder / name)
        return folder / name

    return path_of


OTHERS = {
    "wider": (lambda: network(width=4), r"'0\.weight' has shape \(4, 2\).*shape \(3, 2\)"),
    "more inputs": (lambda: bnn.BNN(mlp(3, 3, 1), Gaussian()), r"'0\.weight' has shape \(3, 3\)"),
    "deeper": (lambda: bnn.BNN(mlp(2, 3, 1, 1), Gaussian()), r"has the site '4\.weight'"),
    "float64": (lambda: bnn.BNN(mlp(2, 3, 1).double(), Gaussian()), "float64.*float32"),
    "prior": (lambda: network(prior={"2.bias": bnn.priors.Normal(1.1)}), "'2.bias'.*prior"),
    "activation": (lambda: network(activation=nn.Softsign), "activation|Softsign"),
    "likelihood": (lambda: bnn.BNN(mlp(2, 3, 1), StudentT()), "likelihood"),
}


@pytest.mark.parametrize("name", ["mean_field", "laplace_diagonal", "from_draws", "ensemble"])
@pytest.mark.parametrize("other", OTHERS)
def test_another_model_is_named(path_of, name, other):
    make, message = OTHERS[other]
    with pytest.raises(ValueError, match=message):
        bnn.load(path_of(name), make())


def test_another_noise_is_named(path_of):
    with pytest.raises(ValueError, match="lacks the saved site 'noise_scale'"):
        bnn.load(path_of("mean_field"), network(0.5))
    with pytest.raises(ValueError, match="the likelihood or its noise"):
        bnn.load(path_of("calibrated"), network(0.51))
    with pytest.raises(ValueError, match=r"0\.51 for its likelihood's scale"):
        bnn.load(path_of("from_moments"), network(0.51))
    assert bnn.load(path_of("from_moments"), network(2.0), check=False).predict(
        NEW
    ).aleatoric.max() == pytest.approx(4)


@pytest.mark.parametrize("data", [None, (X, Y)])
def test_another_backbone_or_dropout_rate_is_noticed(data, tmp_path):
    net = nn.Sequential(nn.Linear(2, 30).requires_grad_(False), nn.Dropout(0.2), nn.Linear(30, 1))
    model = regression(net)
    fit = bnn.from_guide(model, bnn.guides.Dropout(model), data=data)
    fit.save(tmp_path / "fit")
    net[2].reset_parameters()
    assert kinds.answers(bnn.load(tmp_path / "fit", regression(net))) == kinds.answers(fit)
    net[1].p = 0.5
    with pytest.raises(ValueError, match=r"a layer|Dropout"):
        bnn.load(tmp_path / "fit", regression(net))
    net[0].weight[0, 0] += 0.001
    with pytest.raises(ValueError, match=r"frozen tensor '0\.weight'"):
        bnn.load(tmp_path / "fit", regression(net))


@pytest.mark.parametrize("widths", [(2, 300, 300, 1), (2, *[16] * 40, 1)], ids=["wide", "deep"])
def test_another_machines_rounding_is_no_change(widths, tmp_path):
    class Precise(nn.Linear):
        def forward(self, x):
            return (x.double() @ self.weight.double().T + self.bias).float()

    net = mlp(*widths, activation=nn.ReLU)
    model = bnn.BNN(net, Gaussian(1e-3))
    fit = bnn.from_draws(model, bnn.prior(model, X).sample(1, seed=0), data=(X, Y))
    fit.save(tmp_path / "fit")
    for layer in net[::2]:
        layer.__class__ = Precise
    data = X.nextafter(X + 1), Y.double() * (1 + 2e-7)
    loaded = bnn.load(tmp_path / "fit", bnn.BNN(net, Gaussian(1e-3)), data=data)
    torch.testing.assert_close(loaded.predict(NEW).mean, fit.predict(NEW).mean)


@given(st.integers(0, 11), st.integers(0, 11), st.booleans())
def test_other_rows_are_noticed(path_of, row, other, swap):
    x, y = X.clone(), Y.clone()
    if swap and row != other:
        y[[row, other]] = y[[other, row]]
    else:
        x[row, other % 2] += 0.01
    with pytest.raises(ValueError, match="does not hold the rows that were fitted"):
        kinds.load("auto_low_rank", path_of("auto_low_rank"), data=(x, y))


def test_the_same_rows_are_recognised_in_any_form(path_of):
    path = path_of("mean_field")
    expected = kinds.fit("mean_field").free_energy(draws=9, seed=4).value
    for data in [
        (X.double().numpy(), Y[:, None]),
        DataLoader(TensorDataset(X, Y), 5, shuffle=True),
    ]:
        loaded = bnn.load(path, network(), data=data)
        assert loaded.free_energy(draws=9, seed=4).value == pytest.approx(expected)
    with pytest.raises(ValueError, match="data has 11 rows, but 12 were fitted"):
        bnn.load(path, network(), data=(X[1:], Y[1:]))


def test_a_guide_of_ones_own_is_asked_for_and_checked(path_of):
    def heavy_tailed(x, y=None):
        spread = pyro.param("spread", torch.ones(2), constraint=dist.constraints.positive)
        pyro.sample("w", dist.Laplace(pyro.param("loc", torch.zeros(2)), spread).to_event(1))
        pyro.sample("scale", dist.LogNormal(pyro.param("log_scale", torch.zeros(())), 0.1))

    def larger(x, y=None):
        pyro.param("more", torch.zeros(()))
        kinds.own_guide(x, y)

    for guide, message in [
        (None, "own_guide is your own.*pass guide="),
        (heavy_tailed, "'w' has another distribution"),
        (larger, "no value for the pyro.param 'more'"),
    ]:
        with pytest.raises(ValueError, match=message):
            bnn.load(path_of("own_guide"), kinds.line, guide=guide)


def test_a_file_cannot_name_code(path_of, tmp_path):
    tensors, content, version = storage.read(path_of("mean_field"), "posterior", 1)
    content["posterior"]["guide"]["recipe"]["family"] = "init_to_mean"
    storage.write(tmp_path / "fit", "posterior", version, tensors, content)
    with pytest.raises(ValueError, match="no guide 'init_to_mean'"):
        bnn.load(tmp_path / "fit", network())
    storage.write(tmp_path / "fit", "posterior", 99, tensors, content)
    with pytest.raises(ValueError, match="format version 99"):
        bnn.load(tmp_path / "fit", network())


def test_extra_comes_back_without_the_model_and_a_bad_one_loses_nothing(tmp_path):
    fit, extra = quick_fit(network(), X, Y), {"columns": ["größe", "=1+1"], "$tensor": None}
    fit.save(tmp_path / "fit", extra=extra)
    with pytest.raises(TypeError, match="Tensor cannot be saved as JSON"):
        fit.save(tmp_path / "fit", extra=X)
    assert bnn.load_extra(tmp_path / "fit") == extra
