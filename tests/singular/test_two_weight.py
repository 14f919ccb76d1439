import math

import numpy as np
import pyro
import pytest
import torch
from matplotlib.collections import PathCollection
from scipy.integrate import dblquad

import pyro_bnn as bnn
from pyro_bnn import singular
from pyro_bnn.singular.contours import MASSES, contour_levels


def log_likelihood(x, y, a, b):
    return torch.distributions.Normal(a * torch.tanh(x.double() * b), 1.0).log_prob(y).sum(0)


@pytest.mark.parametrize("truth", [{}, {"a": 1.0, "b": 2.0}])
def test_the_free_energy_matches_draws_from_the_prior(truth):
    x, y = singular.two_weight(**truth).data(30, seed=0)
    terms = log_likelihood(x, y, *torch.randn(2, 300_000, dtype=torch.float64))
    expected = math.log(len(terms)) - float(terms.logsumexp(0))
    assert singular.two_weight_free_energy(x, y) == pytest.approx(expected, abs=0.02)


def test_the_free_energy_follows_a_posterior_far_into_the_prior_s_tail():
    x = torch.linspace(-0.3, 0.3, 20)[:, None]
    y = 30 * torch.tanh(20 * x)
    found = singular.two_weight_free_energy(x, y)

    def density(a, b):
        return math.exp(float(log_likelihood(x, y, a, b)) - (a**2 + b**2) / 2 + found) / math.pi

    assert dblquad(density, 8, 26, 26, 31, epsabs=1e-4)[0] == pytest.approx(1, abs=1e-3)


def test_the_density_is_the_model_s_own_and_sums_to_one():
    problem = singular.two_weight()
    x, y = problem.data(5000, seed=0)
    a, b = np.linspace(-5, 5, 2001), np.linspace(-5, 5, 1601)
    density = singular.two_weight_density(x, y, a, b)
    assert float(density.sum()) * (a[1] - a[0]) * (b[1] - b[0]) == pytest.approx(1, abs=1e-3)
    point = {"a": torch.tensor([[a[1100]]]), "b": torch.tensor([[b[805]]])}
    trace = pyro.poutine.trace(pyro.condition(problem.model, point)).get_trace(x.double(), y)
    expected = float(trace.log_prob_sum()) + singular.two_weight_free_energy(x, y)
    assert float(density[805, 1100].log()) == pytest.approx(expected, abs=1e-3)


def test_contours_hold_their_share_of_a_gaussian():
    grid = np.linspace(-6, 6, 601)
    levels = contour_levels(np.exp(-(grid**2 + grid[:, None] ** 2) / 2))
    np.testing.assert_allclose(levels, 1 - np.array(MASSES), rtol=0.02)


def test_the_plot_draws_each_method_where_the_posterior_is():
    guides = {"mean-field": bnn.guides.MeanField}
    figure = singular.plot_two_weight(guides, sizes=[300], truths=[(0, 0), (2.5, 1)], seed=0)
    figure.draw_without_rendering()
    assert [ax.get_ylabel().split()[0] for ax in figure.axes[::2]] == ["exact", "NUTS", *guides]
    assert [ax.get_title().split(":")[0] for ax in figure.axes[:2]] == ["singular", "regular"]
    grid = np.linspace(-5, 5, 501)
    for column, (a, b) in enumerate([(0, 0), (2.5, 1)]):
        data = singular.two_weight(a=a, b=b).data(300, seed=0)
        density = singular.two_weight_density(*data, grid, grid).numpy()
        (draws,) = (c for c in figure.axes[2 + column].collections if isinstance(c, PathCollection))
        expected = [np.average(abs(grid), weights=density.sum(axis)) for axis in (0, 1)]
        np.testing.assert_allclose(abs(draws.get_offsets()).mean(0), expected, atol=0.1)
    # One of two mirrored modes costs log 2.
    assert math.log(2) < float(figure.axes[5].texts[0].get_text().removeprefix("gap")) < 3


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="one number a row"):
        singular.two_weight_free_energy(torch.ones(5, 2), torch.ones(5))
    with pytest.raises(ValueError, match="must be finite"):
        singular.two_weight_free_energy([1.0], [math.nan])
    with pytest.raises(TypeError, match="dict of factories"):
        singular.plot_two_weight([bnn.guides.MeanField])
    with pytest.raises(ValueError, match=r"pairs \(a, b\)"):
        singular.plot_two_weight({}, truths=(1.0, 2.0))
