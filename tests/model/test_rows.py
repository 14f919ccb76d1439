"""What a model may be: its arguments, its rows, and what is refused."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from cases import Linear, mlp, quick_fit, regression
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import pyro_bnn as bnn
from pyro_bnn.inference.batches import make_batches
from pyro_bnn.model.dataset import load_dataset
from pyro_bnn.model.parameters import Parameters
from pyro_bnn.objectives.elbo import elbo_terms


def weights(size=2):
    return pyro.sample("w", dist.Normal(0.0, 1.0).expand([size]).to_event(1))


def fixed_guide(*args, **kwargs):
    pyro.sample("w", dist.Delta(torch.tensor([0.5, -1.0]), event_dim=1))


def plated(x, y=None):
    mean = x @ weights()
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def unplated(x, y=None):
    pyro.sample("y", dist.Normal(x @ weights(), 1.0).to_event(1), obs=y)


def masked(x, keep, y=None):
    mean = x @ weights()
    with pyro.plate("data", len(x)), pyro.poutine.mask(mask=keep):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def rows_last(x, y=None):
    mean = weights()[:, None] * x[:, 0]
    with pyro.plate("outputs", 2, dim=-2), pyro.plate("data", len(x), dim=-1):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def with_table(group, table, y=None, z=None):
    effect = table @ weights()
    with pyro.plate("groups", len(table)):
        pyro.sample("z", dist.Normal(effect, 2.0), obs=z)
    with pyro.plate("data", len(group)):
        pyro.sample("y", dist.Normal(effect[group], 1.0), obs=y)


def by_factor(x, y):
    error = x @ weights() - y
    with pyro.plate("data", len(x)):
        pyro.factor("fit", -error.abs())


def table_case(rows, groups):
    x = torch.randint(groups, (rows,)), torch.randn(groups, 2)
    return with_table, x, {"y": torch.randn(rows), "z": torch.randn(groups)}


CASES = {
    "plate": lambda n: (plated, torch.randn(n, 2), torch.randn(n)),
    "axis 0": lambda n: (unplated, torch.randn(n, 2), torch.randn(n)),
    "mask": lambda n: (masked, (torch.randn(n, 2), torch.rand(n) < 0.5), torch.randn(n)),
    "rows last": lambda n: (rows_last, torch.randn(n, 2), torch.randn(2, n)),
    "table": lambda n: table_case(n, 3),
    "factor": lambda n: (by_factor, torch.randn(n, 2), torch.randn(n)),
}


@given(st.sampled_from(sorted(CASES)), st.integers(4, 14), st.integers(1, 3), st.integers(0, 99))
def test_minibatches_average_to_stock_pyros_log_likelihood(case, rows, size, seed):
    torch.manual_seed(seed)
    model, x, y = CASES[case](rows)
    dataset, _ = load_dataset(model, x, y, Parameters(), seed)
    batches, axes = make_batches(dataset, size, seed), dataset.description.scored_axes
    terms = [elbo_terms(model, fixed_guide, batches.next(), axes) for _ in range(rows)]
    average = sum(t.rows * batches.scale + t.other for t in terms) / rows
    conditioned = pyro.condition(model, {"w": torch.tensor([0.5, -1.0])})
    trace = dataset.data.call(pyro.poutine.trace(conditioned).get_trace)
    expected = -trace.log_prob_sum(lambda name, site: name != "w")
    assert average.item() == pytest.approx(expected.item(), rel=1e-4)


def test_a_table_with_as_many_rows_as_the_data_is_not_sliced():
    model, x, y = table_case(8, 8)
    rows = load_dataset(model, x, y, Parameters(), 0)[0].description.rows
    assert rows.input_axes == {"group": 0, "y": 0}
    assert rows.site_axes == {"y": 0}


def per_row_latent(x, y=None):
    mean = x @ weights()
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(pyro.sample("own", dist.Normal(mean, 1.0)), 1.0), obs=y)


def centring(x, y=None):
    plated(x - x.mean(0), y)


def by_maximum(x, y=None):
    plated(x / x.round().clamp(max=1).max(), y)


def summed_factor(x, y):
    pyro.factor("fit", -(x @ weights() - y).square().sum())


def rescaled(x, y=None):
    mean = x @ weights()
    with pyro.plate("data", len(x)), pyro.poutine.scale(scale=1000 / len(x)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (per_row_latent, "'own'"),
        (centring, "'y'"),
        (by_maximum, "'y'"),
        (rescaled, "'y'"),
        (summed_factor, "axis"),
    ],
)
def test_rows_that_cannot_be_parted_are_refused_by_name_and_fit_whole(model, cause):
    x, y = torch.randn(30, 2), torch.randn(30)
    with pytest.raises(ValueError, match=f"minibatches.*{cause}"):
        quick_fit(model, x, y, batch_size=10)
    assert np.isfinite(quick_fit(model, x, y, engine="compiled").free_energy(draws=10).value)


def test_per_row_latents_are_fitted_and_then_drawn_afresh_for_new_rows():
    x, y = torch.randn(30, 2), torch.randn(30)
    fit = bnn.svi(per_row_latent, bnn.guides.MeanField(per_row_latent), x, y, seed=0)
    assert fit.to_arviz(draws=5).posterior["own"].dims == ("chain", "draw", "data")
    for rows in (1, 30, 7):
        variance = fit.predict(torch.zeros(rows, 2), draws=4000, seed=0).variance
        torch.testing.assert_close(variance, torch.full((rows,), 2.0), rtol=0.06, atol=0)


@pytest.mark.parametrize("method", [quick_fit, bnn.nuts])
def test_a_models_own_subsampling_is_refused_by_name(method):
    def model(x, y=None):
        w = weights()
        with pyro.plate("mine", len(x), subsample_size=5) as rows:
            pyro.sample("y", dist.Normal(x[rows] @ w, 1.0), obs=y[rows])

    with pytest.raises(ValueError, match="'mine' subsamples"):
        method(model, torch.randn(20, 2), torch.randn(20))


@pytest.mark.parametrize("method", [quick_fit, bnn.nuts])
@pytest.mark.parametrize("model", [plated, unplated])
def test_a_column_under_a_vector_is_refused_before_the_first_step(method, model):
    with pytest.raises(ValueError, match=r"site 'y' observes shape \(20, 1\).*400 terms"):
        method(model, torch.randn(20, 2), torch.randn(20, 1))


class MaskedMean(nn.Linear):
    def forward(self, values, mask):
        assert mask.dtype is torch.int64
        return super().forward(values * mask)


def masked_plain(values, mask, target=None):
    assert mask.dtype is torch.int64
    plated(values * mask, target)


@pytest.mark.parametrize("lifted", [False, True])
def test_tuples_lists_dicts_and_arrays_give_one_result(lifted):
    model = regression(MaskedMean(2, 1)) if lifted else masked_plain
    values, mask, y = torch.randn(40, 2), torch.randint(2, (40, 2)), torch.randn(40)
    arrays = values.double().numpy(), mask.numpy()
    forms = [(values, mask), [values, mask], {"mask": mask, "values": values}, arrays]
    forms.append((pd.DataFrame(arrays[0]), mask))
    means = [
        quick_fit(model, x, y, batch_size=8, engine="compiled").predict(x, draws=9, seed=0).mean
        for x in forms
    ]
    assert all(torch.equal(mean, means[0]) for mean in means)


def test_arrays_take_the_type_of_a_plain_float64_model():
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(torch.zeros(2, dtype=torch.float64), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(x @ w, 1.0).to_event(1), obs=y)

    x = np.ones((5, 2), np.float32)
    assert quick_fit(model, x, [1.0] * 5).predict(x, draws=2).mean.dtype is torch.float64


def test_a_model_may_close_over_its_data():
    case = Linear.simulate()

    def model():
        case.model(case.x, case.y)

    guide = pyro.infer.autoguide.AutoMultivariateNormal(model)
    case.assert_recovered(bnn.svi(model, guide, particles=8, seed=0).sample(4000, seed=0)["w"])


def test_many_rows_are_described_from_a_few_unless_shapes_depend_on_them():
    seen = []

    def model(group, y=None):
        seen.append(len(group))
        effect = weights(int(group.max()) + 1)
        pyro.sample("y", dist.Normal(effect[group], 1.0).to_event(1), obs=y)

    group = torch.zeros(70_000, dtype=torch.long)
    group[-1] = 2
    dataset, _ = load_dataset(model, group, torch.randn(70_000), Parameters(), 0)
    assert seen[0] < 1000
    assert dataset.description.latents["w"].typical.shape == (3,)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (torch.zeros(0, 2), torch.zeros(0), "no rows"),
        (torch.zeros(5, 2), None, "pass the targets"),
        (torch.zeros(5, 2), {"z": torch.zeros(5)}, "key 'z'"),
        ((torch.zeros(5, 2), torch.zeros(5)), torch.zeros(5), "no argument is left"),
        (np.array([["a", "b"]]), torch.zeros(1), "must be numbers"),
    ],
)
def test_bad_data_name_their_cause(x, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quick_fit(plated, x, y)


def test_a_weighted_sampler_is_refused():
    rows = TensorDataset(torch.randn(10, 2), torch.randn(10))
    loader = DataLoader(rows, 5, sampler=WeightedRandomSampler(torch.rand(10), 10))
    with pytest.raises(ValueError, match="reweighted"):
        quick_fit(regression(mlp(2, 1)), loader)
