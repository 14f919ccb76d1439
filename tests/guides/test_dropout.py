"""MC dropout, against torch's own dropout and closed forms."""

import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import Linear, mlp, quick_fit
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import SVI, Predictive, Trace_ELBO
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.data import DataLoader, TensorDataset

import pyro_bnn as bnn
from pyro_bnn.guides import Dropout
from pyro_bnn.guides.dropout.masks import Request, SharedMasks


class Net(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self.run = forward
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *x):
        return self.run(self, *x)


def lift(net, **options):
    return bnn.BNN(net, bnn.likelihoods.Gaussian(0.5), **options)


def wrap(net, **options):
    model = lift(net)
    return bnn.from_guide(model, Dropout(model, **options))


def pooled(layer, width=4):
    def forward(self, x):
        return self.out(self.layer(x).flatten(1).unflatten(1, (-1, width)).tanh().mean(1))

    return Net(forward, layer=layer, out=nn.Linear(width, 1))


def call(function, **layers):
    return pooled(Net(function, **layers))


def causal(self, x):
    p = 0.4 if self.training else 0.0
    heads = x[:, None].expand(-1, 2, -1, -1)
    return F.scaled_dot_product_attention(
        heads, x[:, None], x[:, None], dropout_p=p, is_causal=True, enable_gqa=True
    )


def in_place(self, x):
    F.dropout(x, 0.3, self.training, inplace=True)
    return x


def time_first(self, x):
    return self.drop(x.transpose(0, 1)).transpose(0, 1)


def merged_time_first(self, x):
    return self.drop(x.transpose(0, 1).flatten(0, 1)).unflatten(0, (4, -1)).transpose(0, 1)


# Each takes (row, 4, 4), so that 4 rows could be taken for any axis.
NETWORKS = {
    "Dropout": lambda: pooled(nn.Dropout(0.3)),
    "Dropout1d": lambda: pooled(nn.Dropout1d(0.3)),
    "Dropout2d": lambda: pooled(nn.Sequential(nn.Unflatten(2, (2, 2)), nn.Dropout2d(0.3))),
    "Dropout3d": lambda: pooled(nn.Sequential(nn.Unflatten(2, (1, 2, 2)), nn.Dropout3d(0.3))),
    "AlphaDropout": lambda: pooled(nn.AlphaDropout(0.3)),
    "FeatureAlphaDropout": lambda: pooled(nn.FeatureAlphaDropout(0.3)),
    "torch.dropout": lambda: call(lambda self, x: torch.dropout(x, 0.3, self.training)),
    "in place": lambda: call(in_place),
    "only in training": lambda: call(
        lambda self, x: self.drop(x) if self.training else x, drop=nn.Dropout(0.3)
    ),
    "one is always off": lambda: call(
        lambda self, x: F.dropout(F.dropout(x, 0.8, False), 0.2, self.training)
    ),
    "time first": lambda: call(time_first, drop=nn.Dropout(0.3)),
    "rows merged": lambda: call(
        lambda self, x: self.drop(x.flatten(0, 1)).view(x.shape), drop=nn.Dropout(0.3)
    ),
    "rows merged behind time": lambda: call(merged_time_first, drop=nn.Dropout(0.3)),
    "causal attention": lambda: call(causal),
    "MultiheadAttention": lambda: call(
        lambda self, x: self.heads(x, x, x)[0],
        heads=nn.MultiheadAttention(4, 2, dropout=0.4, batch_first=True),
    ),
    "transformer": lambda: pooled(nn.TransformerEncoderLayer(4, 2, 8, 0.3, batch_first=True)),
    "LSTM": lambda: call(
        lambda self, x: self.rnn(x.transpose(0, 1))[1][1].transpose(0, 1),
        rnn=nn.LSTM(4, 4, 2, dropout=0.4, bidirectional=True),
    ),
    "GRU": lambda: call(
        lambda self, x: self.rnn(x)[0], rnn=nn.GRU(4, 4, 3, dropout=0.4, batch_first=True)
    ),
}


def assert_like(prediction, draws):
    """The mean and spread are those of `draws`, within their Monte Carlo error."""
    spread = draws.std(0)
    assert ((prediction.mean - draws.mean(0)) / spread).abs().max() < 0.15
    assert (prediction.epistemic.sqrt() / spread - 1).abs().max() < 0.12


def assert_one_value_an_input(posterior, x):
    first, second = posterior.functions(2, seed=0)
    whole, order = first(x), torch.randperm(len(x))
    torch.testing.assert_close(first(x[order]), whole[order])
    for size in (1, 4):
        torch.testing.assert_close(torch.cat([first(part) for part in x.split(size)]), whole)
    assert not torch.allclose(second(x), whole)


@pytest.mark.parametrize("make", NETWORKS.values(), ids=list(NETWORKS))
def test_a_networks_own_dropout_is_torchs(make):
    net, x = make(), torch.randn(8, 4, 4) + 1
    before, posterior = x.clone(), wrap(net)
    assert_one_value_an_input(posterior, x)
    with torch.no_grad():
        draws = net(x[:2].repeat(4000, 1, 1)).unflatten(0, (4000, 2))
    assert_like(posterior.predict(x[:2], draws=1000, seed=0), draws)
    assert torch.equal(x, before)


def test_packed_sequences_share_masks_step_by_step():
    def forward(self, x):
        lengths = (x[..., 0] != 0).sum(1)
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        padded = pad_packed_sequence(self.rnn(packed)[0])[0]  # As long as the longest row.
        return F.dropout(padded, 0.3, self.training).sum(0)

    x = torch.randn(8, 5, 3) * (torch.arange(5) <= torch.arange(8)[:, None] % 5)[..., None]
    assert_one_value_an_input(wrap(Net(forward, rnn=nn.GRU(3, 6, 2, dropout=0.5))), x)


@pytest.mark.parametrize("first", [1.0, -1.0])
def test_a_selection_of_rows_shares_its_mask(first):
    def forward(self, x):
        chosen, hidden = x[:, 0] > 0, x.clone()
        hidden[chosen] = F.dropout(x[chosen], 0.5, self.training)
        return self.out(hidden)

    x = torch.randn(8, 16)
    x[0, 0] = first
    assert_one_value_an_input(wrap(Net(forward, out=nn.Linear(16, 1))), x)


def test_a_pyro_module_with_tokens_and_a_recurrent_cell():
    class Model(pyro.nn.PyroModule):
        def __init__(self):
            super().__init__()
            self.embed = pyro.nn.PyroModule[nn.Embedding](5, 8)
            self.cell = pyro.nn.PyroModule[nn.GRUCell](8, 8)
            self.w = pyro.nn.PyroSample(dist.Normal(0.0, 1.0).expand([8]).to_event(1))

        def forward(self, tokens, y=None):
            state = None
            for step in self.embed(tokens).unbind(1):
                state = self.cell(step, state)
            mean = torch.einsum("ri,i->r", state, 2 * self.w)
            with pyro.plate("data", len(tokens)):
                pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    model, tokens = Model(), torch.randint(5, (8, 3))
    for p in ({"w": 0.4}, {"cell.*": 0.4}):
        assert_one_value_an_input(
            quick_fit(model, tokens, torch.randn(8), Dropout(model, p=p)), tokens
        )


def test_functional_dropout_varies_while_batch_norm_stays_fixed():
    net = Net(
        lambda self, x: self.out(F.dropout(self.norm(self.first(x)).relu(), 0.3, self.training)),
        first=nn.Linear(2, 16),
        norm=nn.BatchNorm1d(16),
        out=nn.Linear(16, 1),
    )
    x = torch.randn(64, 2) * 2 + 1
    for _ in range(20):
        net(x)
    state = copy.deepcopy(net.state_dict())
    model = lift(net)
    wrapped, fitted = wrap(net), quick_fit(model, x, x[:, :1], Dropout(model), lr=1e-9)
    for posterior in (wrapped, fitted):
        # The last layer is linear, so the mean over masks is the network in eval mode.
        prediction = posterior.predict(x[:5], draws=1000, seed=0)
        error = (prediction.mean - copy.deepcopy(net).eval()(x[:5])) / prediction.epistemic.sqrt()
        assert error.abs().max() < 0.12
        alone = posterior.predict(x[:1], draws=1000, seed=0)
        torch.testing.assert_close(alone.mean, prediction.mean[:1])
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert net.training


def test_no_dropout_is_an_error_and_never_zero_variance():
    x, y = torch.randn(20, 2), torch.randn(20, 1)
    for net in (mlp(2, 4, 1), nn.Sequential(nn.Dropout(0.0), nn.Linear(2, 1))):
        model = lift(net)
        for attempt in (
            lambda model=model: bnn.svi(model, Dropout(model), x, y),
            lambda model=model: bnn.from_guide(model, Dropout(model), data=(x, y)),
            lambda net=net: wrap(net).predict(x),
            lambda net=net: wrap(net).functions(1)[0](x),
        ):
            with pytest.raises(ValueError, match=r"has no dropout.*Pass p="):
                attempt()


@pytest.mark.parametrize("options", [{}, {"p": 0.2}], ids=["own", "inserted"])
def test_a_function_gives_each_of_many_inputs_one_value(options):
    net = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Dropout(0.2), nn.Linear(64, 1))
    posterior, x, order = wrap(net, **options), torch.randn(1000, 2), torch.randperm(1000)
    functions = posterior.functions(10, seed=0)
    for function in functions:
        whole = function(x)
        torch.testing.assert_close(torch.cat([function(part) for part in x.split(64)]), whole)
        torch.testing.assert_close(function(x[order]), whole[order])
    values = torch.stack([function(x) for function in functions])
    assert len(values[:, 0].unique()) == 10
    loader = DataLoader(TensorDataset(x), batch_size=300, shuffle=True)
    torch.testing.assert_close(posterior.predict(loader, draws=10, seed=0).mean, values.mean(0))
    assert torch.autograd.functional.jacobian(functions[0], x[:1]).abs().sum() > 0


def test_p_goes_before_each_trainable_layer_and_replaces_the_networks_own():
    conv, frozen, out = nn.Conv1d(2, 3, 3), nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 1)
    nn.utils.parametrizations.weight_norm(out)
    net = nn.Sequential(conv, nn.Flatten(), nn.Dropout(0.9), frozen, nn.Tanh(), out)
    x = torch.randn(2, 2, 4)

    def by_hand(first, last):
        hidden = conv(F.dropout(x.repeat(4000, 1, 1), first)).flatten(1)
        return out(F.dropout(frozen(hidden).tanh(), last)).unflatten(0, (4000, 2)).detach()

    assert_like(wrap(net, p=0.3).predict(x, seed=0), by_hand(0.3, 0.3))
    assert_like(wrap(net, p={"*": 0.5, "0.weight": 0}).predict(x, seed=0), by_hand(0, 0.5))


@pytest.mark.parametrize("name", ["LSTM", "transformer"])
def test_p_reaches_recurrent_and_attention_layers(name):
    inner = wrap(NETWORKS[name](), p={"*_l1": 0.3} if name == "LSTM" else {"*_proj*": 0.3})
    assert_one_value_an_input(inner, torch.randn(8, 4, 4))


def ridge(case, p):
    """Dropout on a linear model's inputs is a ridge penalty."""
    gram = case.x.T @ case.x
    precision = (gram + p / (1 - p) * gram.diag().diag()) / case.noise**2 + torch.eye(3)
    return torch.linalg.solve(precision, case.x.T @ case.y / case.noise**2)


@pytest.mark.parametrize("rows", ["all", "minibatch", "loader"])
def test_training_a_plain_model_reaches_the_closed_form(rows):
    case = Linear.simulate(rows=40, noise=2.0)
    data = (case.x, case.y)
    if rows == "loader":
        data = (DataLoader(TensorDataset(*data), batch_size=20, shuffle=True),)
    options = {"batch_size": 10, "steps": 4000} if rows == "minibatch" else {"steps": 1000}
    fit = bnn.svi(case.model, Dropout(case.model, p=0.3), *data, seed=0, **options)
    assert fit.diagnostics.engine == "compiled"
    w = fit.sample(1)["w"][0]
    torch.testing.assert_close(w, ridge(case, 0.3), atol=0.08, rtol=0)  # A quarter of a spread.
    penalty = -dist.Normal(0.0, 1.0).log_prob(w).sum()
    assert fit.history["kl"].iloc[-1] == pytest.approx(float(penalty), abs=1e-3)
    variance = (case.x * w).square().sum(1) * 0.3 / 0.7
    torch.testing.assert_close(fit.predict(case.x, seed=0).epistemic, variance, rtol=0.15, atol=0)


@pytest.mark.parametrize("engine", ["compiled", "eager"])
def test_training_gives_each_row_its_own_mask(engine):
    net = nn.Sequential(nn.Dropout(0.5), nn.Linear(1, 1, bias=False))
    nn.init.ones_(net[1].weight)
    model, x = lift(net), torch.ones(400, 1)
    fit = quick_fit(model, x, 0 * x, Dropout(model), steps=100, lr=1e-9, engine=engine)
    # A kept row costs 8 nats more than a dropped one. One mask for all would spread 20 times more.
    assert fit.history["fit"].std() == pytest.approx(8 * 0.5 * 400**0.5, rel=0.25)


def test_it_works_through_the_library_in_float64(tmp_path):
    net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1)).double()
    model, x = bnn.BNN(net, bnn.likelihoods.Gaussian()), torch.randn(30, 2)
    y, guide = x[:, :1].sin(), Dropout(model)
    fit = quick_fit(model, x.numpy(), y, guide, validation=(x, y))
    assert not list(guide.parameters())
    tree = fit.to_arviz(draws=6, seed=0)
    tree.to_netcdf(tmp_path / "fit.nc", engine="h5netcdf")
    assert {v.dtype.name for group in tree.leaves for v in group.data_vars.values()} == {"float64"}
    means = torch.stack([function(x) for function in fit.functions(6, seed=0)])
    by_hand = dist.Normal(means, fit.sample(1)["noise_scale"]).log_prob(y.double())[..., 0]
    torch.testing.assert_close(torch.tensor(tree.log_likelihood["y"].values[0]), by_hand)
    report = bnn.compare({"dropout": fit}, test=(x, y), draws=20, seed=0)
    assert "point mass" in report.notes["dropout"]["free_energy"]
    assert report.table["test_log_density"].notna().all()
    assert not any("key" in ax.get_xlabel() for ax in report.plot("marginals").axes)
    warm = quick_fit(model, x, y, Dropout(model), init=quick_fit(model, x, y), lr=1e-9)
    assert not torch.allclose(warm.sample(1)["0.weight"][0], net[0].weight)


def test_a_trained_networks_noise_is_estimated_or_asked_for():
    net, x = nn.Linear(3, 1), torch.randn(2000, 3)
    y = net(x).detach() + 0.3 * torch.randn(2000, 1)
    model = bnn.BNN(net, bnn.likelihoods.Gaussian(), prior=bnn.priors.Hierarchical())
    with pytest.raises(ValueError, match=r"'noise_scale'.*data=\(x, y\)"):
        bnn.from_guide(model, Dropout(model, p=0.1))
    draw = bnn.from_guide(model, Dropout(model, p=0.1), data=(x, y)).sample(1)
    expected = (0.3**2 + net.weight.detach().square().sum() / 9).sqrt()
    assert float(draw["noise_scale"]) == pytest.approx(float(expected), rel=0.04)
    assert torch.equal(draw["weight"][0], net.weight)
    told = bnn.from_guide(model, Dropout(model, p=0.1, init_loc={"noise_scale": 0.7}))
    torch.testing.assert_close(told.predict(x[:2], draws=3).aleatoric, torch.full((2, 1), 0.49))
    with pytest.raises(ValueError, match=r"'noise_scale' could not be estimated.*y holds nan"):
        bnn.from_guide(
            bnn.BNN(net, model.likelihood), Dropout(model, p=0.1), data=(x, y * torch.nan)
        )


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_noise_is_found_in_any_unit(unit):
    net, x = nn.Linear(1, 1, bias=False), torch.randn(1000, 1)
    nn.init.constant_(net.weight, unit)
    model, y = bnn.BNN(net, bnn.likelihoods.Gaussian()), unit * (x + torch.randn(1000, 1))
    draw = bnn.from_guide(model, Dropout(model, p=0.01), data=(x, y)).sample(1)
    assert float(draw["noise_scale"]) == pytest.approx(unit, rel=0.07)


def test_training_refuses_a_prior_that_would_collapse():
    model = lift(mlp(2, 4, 1), prior=bnn.priors.Hierarchical())
    with pytest.raises(ValueError, match=r"shrink to zero.*'0\.prior_scale'"):
        quick_fit(model, torch.randn(9, 2), torch.randn(9), Dropout(model, p=0.1))


def test_merged_rows_are_found_where_a_rows_tokens_are_alike():
    posterior = wrap(
        pooled(
            Net(
                lambda self, x: (
                    F.dropout(x.transpose(0, 1).flatten(0, 1)).unflatten(0, (3, -1)).transpose(0, 1)
                )
            )
        )
    )
    assert_one_value_an_input(posterior, torch.randn(8, 1, 4).expand(8, 3, 4))


def test_a_plain_model_is_wrapped_only_with_its_trained_values():
    case, w = Linear.simulate(), torch.tensor([1.0, -2.0, 0.5])
    with pytest.raises(ValueError, match="'w' has no trained value"):
        bnn.from_guide(case.model, Dropout(case.model, p=0.5), data=(case.x, case.y))
    posterior = bnn.from_guide(case.model, Dropout(case.model, p=0.5, init_loc={"w": w}))
    variance = posterior.predict(case.x, seed=0).epistemic
    torch.testing.assert_close(variance, (case.x * w).square().sum(1), rtol=0.15, atol=0)


def test_a_plain_model_may_hold_a_module_in_training_mode():
    net = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
    net, x = net.double(), torch.randn(12, 2, dtype=torch.float64) + 3

    def model(x, y=None):
        mean = pyro.module("net", net)(x)[:, 0]
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    state = copy.deepcopy(net.state_dict())
    fit = quick_fit(model, x.numpy(), x[:, 0].numpy(), Dropout(model))
    assert_one_value_an_input(fit, x)
    assert_one_value_an_input(bnn.from_guide(model, Dropout(model, p=0.2), data=(x, x[:, 0])), x)
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    with pytest.raises(ValueError, match="no density"):
        fit.free_energy()


def test_a_table_among_the_inputs_is_not_taken_for_rows():
    net = Net(
        lambda self, table, item: self.out(F.dropout(F.dropout(table, 0.3)[item], 0.3)),
        out=nn.Linear(16, 1),
    )
    table, items = torch.randn(6, 16), torch.arange(6)
    (function,) = wrap(net).functions(1, seed=0)
    whole = function((table, items))
    torch.testing.assert_close(function((table, items[[4, 1]])), whole[[4, 1]])


def test_stock_pyro_needs_the_guides_model():
    case = Linear.simulate(rows=40, noise=2.0)
    guide = Dropout(case.model, p=0.3)
    optimizer = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99})
    stock = SVI(guide.model, guide, optimizer, Trace_ELBO())
    for _ in range(400):
        stock.step(case.x, case.y)
    fit = bnn.from_guide(case.model, guide)
    w = fit.sample(1)["w"][0]
    torch.testing.assert_close(w, ridge(case, 0.3), atol=0.15, rtol=0)
    x = 100 * case.x[:2]
    for each in (guide, fit.guide):
        draws = Predictive(each.model, guide=each, num_samples=200)(x)["y"]
        variance = (x * w).square().sum(1) * 0.3 / 0.7
        torch.testing.assert_close(draws.var(0), variance, rtol=0.3, atol=0)
        with pytest.raises(ValueError, match=r"pass guide\.model"):
            Predictive(case.model, guide=each, num_samples=2)(x)
    with pytest.raises(ValueError, match=r"pass guide\.model"):
        SVI(case.model, guide, optimizer, Trace_ELBO()).step(case.x, case.y)


def test_an_auxiliary_head_stays_off():
    def forward(self, x):
        out = self.out(F.dropout(x, 0.5, self.training))
        return (out, self.extra(x)) if self.training else out

    extra = nn.Sequential(nn.Dropout(), nn.Linear(9, 1))
    assert_one_value_an_input(
        wrap(Net(forward, out=nn.Linear(9, 1), extra=extra)), torch.rand(8, 9)
    )


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: F.dropout(x) + 1 if self.training else x, r"'layer' \(Net\) needs train"),
        (lambda self, x: torch.stack([F.dropout(row) for row in x]), "more often for more rows"),
        (lambda self, x: torch.native_dropout(x, 0.5, True)[0], "native_dropout"),
    ],
)
def test_what_cannot_be_honoured_is_named(forward, message):
    with pytest.raises(ValueError, match=message):
        wrap(call(forward)).predict(torch.randn(5, 4, 4))


def test_a_discrete_site_is_refused_by_name():
    def model(x, y=None):
        mean = F.dropout(x) * pyro.sample("on", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=y)

    with pytest.raises(ValueError, match="'on' is discrete"):
        quick_fit(model, torch.randn(5), torch.randn(5), Dropout(model))


def test_bad_options_are_named():
    for p in (0, 1, -0.1, "0.1", float("nan"), {}, {"*": 0}, {0: 0.1}):
        with pytest.raises(ValueError, match="p must be a probability"):
            Dropout(lift(mlp(2, 1)), p=p)
    with pytest.raises(ValueError, match=r"'0\.wieght' matches no.*'0\.weight'"):
        wrap(mlp(2, 1), p={"0.wieght": 0.1}).predict(torch.randn(3, 2))
    with pytest.raises(ValueError, match="found no layer"):
        wrap(nn.LayerNorm(2), p=0.1).predict(torch.randn(3, 2))


@given(st.floats(0.05, 0.95), st.integers(0, 2**31))
def test_hashed_masks_are_independent_coins(p, seed):
    key = torch.rand(4, generator=torch.Generator().manual_seed(seed))
    request = Request(torch.empty(128, 128), p, 2)
    masks, nearby = SharedMasks(key, 1, None), SharedMasks(key + torch.eye(4)[3] / 2**23, 1, None)
    first, second, other = masks(request), masks(request), nearby(request)
    assert float(first.float().mean()) == pytest.approx(1 - p, abs=0.02)
    variants = first, second, other, first.roll(1, 0), first.roll(1, 1), first.flip(0).T
    correlations = torch.stack(variants).flatten(1).float().corrcoef() - torch.eye(6)
    assert correlations.abs().max() < 0.05
