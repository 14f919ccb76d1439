"""A lifted network under many draws gives what one draw after another does, by any route."""

import pyro
import pytest
import torch
from cases import mlp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import pyro_bnn as bnn
from pyro_bnn.compile.tiled import Tiled
from pyro_bnn.posterior import network


class Around(nn.Module):
    def __init__(self, call, **layers):
        super().__init__()
        self.call, self.layers = call, nn.ModuleDict(layers or {"f": mlp(2, 5, 1)})

    def forward(self, x):
        return self.call(x, **self.layers)


@pytest.fixture
def compiled(monkeypatch):
    """Sends any amount of work to XLA, and lists whether each result from there was used."""
    used, by_xla = [], network.NetworkModel._by_xla
    monkeypatch.setattr(network, "_COMPILED_WORK", 1)
    monkeypatch.setattr(network, "_CACHED_ELEMENTS", 2**10)
    monkeypatch.setattr(
        network.NetworkModel, "_by_xla", lambda *args: used.append(by_xla(*args)) or used[-1]
    )
    return used


def fitted(net, x):
    model = bnn.BNN(net, bnn.likelihoods.Gaussian())
    guide, y = bnn.guides.MeanField(model, init_scale=0.2), torch.randn(len(x))
    return bnn.svi(model, guide, x, y, steps=1, engine="eager", seed=0)


def assert_predicts_draw_by_draw(fit, x, seed=0):
    means = torch.stack([function(x) for function in fit.functions(19, seed=seed)]).detach()
    found = fit.predict(x, draws=19, seed=seed)
    torch.testing.assert_close(found.mean, means.mean(0), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(found.epistemic, means.var(0, correction=0), rtol=1e-3, atol=1e-6)


def attention():
    block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    return Around(lambda x, block, out: out(block(x).mean(1)), block=block, out=nn.Linear(4, 1))


def recurrent():
    cell = nn.LSTM(4, 3, batch_first=True)
    return Around(lambda x, cell, out: out(cell(x)[0][:, -1]), cell=cell, out=nn.Linear(3, 1))


def convolutional():
    return nn.Sequential(nn.Conv1d(3, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(6, 1))


@pytest.mark.parametrize(
    ("make", "in_xla"), [(attention, True), (recurrent, False), (convolutional, False)]
)
def test_each_kind_of_network(make, in_xla, compiled):
    x = torch.randn(150, 3, 4)
    assert_predicts_draw_by_draw(fitted(make(), x), x)
    assert set(compiled) == {in_xla}


@pytest.mark.parametrize("threads", [1, 2])
@settings(max_examples=10)
@given(st.integers(1, 9), st.integers(1, 20))
def test_tiles_serve_any_number_of_draws_and_rows(threads, draws, rows):
    weights, x, out = torch.randn(draws, 3, 2), torch.randn(rows, 3), torch.empty(draws, rows, 2)
    tiled = Tiled(lambda w, x: (x @ w).tanh(), [weights[0]], torch.randn(8, 3), 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        tiled([weights], x, out)
    torch.testing.assert_close(out, (x @ weights).tanh())


def test_the_free_energy_and_the_log_weights_are_stock_pyros(compiled):
    x = torch.randn(300, 2)
    fit = fitted(mlp(2, 5, 1), x)
    draws, expected = fit.sample(5, seed=0), []
    for i in range(5):
        values = {name: value[i] for name, value in draws.items()}
        q, p = (
            pyro.poutine.trace(pyro.condition(program, values)).get_trace(
                x, fit.dataset.data.arguments["y"]
            )
            for program in (fit.guide, fit.dataset.model)
        )
        expected.append((q.log_prob_sum() - p.log_prob_sum()).item())
    weights = fit.to_arviz(draws=5, seed=0).sample_stats["log_weight"].values[0]
    assert fit.free_energy_terms(draws=5, seed=0)[0].tolist() == pytest.approx(expected, rel=1e-5)
    assert (-weights).tolist() == pytest.approx(expected, rel=1e-5)
    assert set(compiled) == {True}


def test_a_network_whose_surroundings_change_is_not_run_from_its_record(compiled):
    gain, x = [1.0], torch.randn(300, 2)
    fit = fitted(Around(lambda x, f: gain[0] * f(x)), x)
    assert_predicts_draw_by_draw(fit, x)
    gain[0] = 1.01
    assert_predicts_draw_by_draw(fit, x)
    assert compiled == [True, False]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, f: f(x - x.mean(0)),
        lambda x, f: f(x) * pyro.param("gain", torch.tensor(2.0)),
        lambda x, f: f(pyro.deterministic("doubled", 2 * x)),
        lambda x, f: f(x @ torch.randn(2, 2, generator=torch.Generator().manual_seed(0))),
    ],
    ids=["rows together", "param", "site", "own generator"],
)
def test_networks_that_are_no_plain_function_of_a_row(call, compiled):
    x = torch.randn(300, 2)
    assert_predicts_draw_by_draw(fitted(Around(call), x), x)
    assert not any(compiled)
    assert not pyro.get_param_store().keys()


def test_batches_of_different_lengths(compiled):
    def padded(rows):
        return torch.stack(rows)[:, : 3 if len(rows) == 200 else 2]

    x = torch.randn(350, 3, 2)
    fit = fitted(Around(lambda x, f: f(x).mean(1)), x)
    found = fit.predict(DataLoader(list(x), 200, collate_fn=padded), draws=9, seed=0).mean
    parts = [fit.predict(part, draws=9, seed=0).mean for part in (x[:200], x[200:, :2])]
    torch.testing.assert_close(found, torch.cat(parts))


def test_inference_mode_changes_nothing(compiled):
    x = torch.randn(300, 2)
    fit = fitted(mlp(2, 5, 1), x)
    with torch.inference_mode():
        found = fit.predict(x, draws=9, seed=0).mean
    assert torch.equal(found, fit.predict(x, draws=9, seed=0).mean)
    assert set(compiled) == {True}


def test_noise_inside_a_network_differs_between_draws(compiled):
    x = torch.randn(300, 2)
    fit = fitted(Around(lambda x, f: 0 * f(x) + torch.randn(len(x), 1)), x)
    assert float(fit.predict(x, draws=50, seed=0).epistemic.mean()) == pytest.approx(1, abs=0.1)


def test_kept_draws_are_out_of_the_users_reach():
    fit = fitted(mlp(2, 5, 1), torch.randn(20, 2))
    first = fit.sample(3, seed=0)
    expected = {name: value.clone() for name, value in first.items()}
    for value in first.values():
        value.zero_()
    torch.testing.assert_close(fit.sample(3, seed=0), expected, rtol=0, atol=0)


def test_a_fixed_permutation_inside_a_model_stays_fixed():
    def model(x, y=None):
        order = torch.randperm(3, generator=torch.Generator().manual_seed(1))
        w = pyro.sample("w", pyro.distributions.Normal(torch.zeros(3), 1.0).to_event(1))
        with pyro.plate("data", len(x)):
            pyro.sample("y", pyro.distributions.Normal(x[:, order] @ w, 0.1), obs=y)

    x = torch.randn(50, 3)
    y = x @ torch.tensor([1.0, -1.0, 0.5])
    fit = bnn.svi(model, bnn.guides.MeanField(model), x, y, steps=300, lr=0.05, seed=0)
    assert "torch.Generator" in fit.diagnostics.engine_reason
    torch.testing.assert_close(fit.predict(x, draws=30, seed=0).mean, y, rtol=0, atol=0.15)
