import jax
import numpy as np
import pytest
import torch
from compile_helpers import CPU
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

from pyro_bnn.compile.backend import on_device, to_jax
from pyro_bnn.compile.function import compile_function
from pyro_bnn.compile.keys import random_key
from pyro_bnn.compile.operators.gamma import gammaincinv
from pyro_bnn.compile.translate import evaluate
from pyro_bnn.distributions import GeneralizedGamma, TruncatedGeneralizedGamma

both = pytest.mark.parametrize(
    ("family", "values"),
    [(GeneralizedGamma, [0.7, 1.5, 2.0]), (TruncatedGeneralizedGamma, [1.6, 0.8, 2.0, 0.9])],
)
moderate = st.floats(0.5, 4)


def in_scipy(concentration, exponent, rate):
    return stats.gengamma(concentration, 2 * exponent, scale=rate ** (-1 / (2 * exponent)))


def tensors(values):
    return [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in values]


@given(moderate, moderate, moderate, st.floats(0.01, 0.99))
def test_the_whole_distribution_is_scipys(concentration, exponent, rate, level):
    ours, theirs = (
        GeneralizedGamma(*tensors([concentration, exponent, rate])),
        in_scipy(concentration, exponent, rate),
    )
    x, level = tensors([theirs.ppf(level), level])
    found = (
        ours.log_prob(x),
        ours.cdf(x),
        ours.icdf(level),
        ours.entropy(),
        ours.mean,
        ours.variance,
    )
    expected = theirs.logpdf(x.item()), level.item(), x.item(), theirs.entropy(), *theirs.stats()
    assert [value.item() for value in found] == pytest.approx(expected, rel=1e-6, abs=1e-8)


@given(moderate, moderate, moderate, st.floats(0.2, 2))
def test_the_truncated_distribution_agrees_with_quadrature(concentration, exponent, rate, high):
    ours = TruncatedGeneralizedGamma(*tensors([concentration, exponent, rate, high]))
    whole = in_scipy(concentration, exponent, rate)

    def log_density(x):
        return whole.logpdf(x) - whole.logcdf(high)

    def mean(function, end=high):
        return integrate.quad(lambda x: function(x) * np.exp(log_density(x)), 0, end)[0]

    (x,) = tensors([high / 2])
    found = ours.log_prob(x), ours.cdf(x), ours.entropy(), ours.mean
    expected = log_density(high / 2), mean(np.ones_like, high / 2), -mean(log_density), mean(float)
    assert [value.item() for value in found] == pytest.approx(expected, rel=1e-4, abs=1e-6)


@both
def test_draws_and_their_gradients_follow_the_distribution_in_both_engines(family, values):
    def moments(*parameters):
        draws = family(*parameters, validate_args=False).rsample((20_000,))
        return [draws.mean(), draws]

    parameters = tensors(values)
    exact = family(*parameters)
    slopes = [slope.item() for slope in torch.autograd.grad(exact.mean, parameters)]
    program = compile_function(moments, parameters, [1.1 * each for each in parameters])
    program.check()

    def in_xla(arrays):
        return evaluate(program.graph, arrays, program.constants, random_key(0))

    with on_device(CPU):
        compiled = jax.grad(lambda a: tuple(in_xla(a)), has_aux=True)([*map(to_jax, parameters)])
    mean, draws = moments(*parameters)
    for gradient, drawn in [compiled, (torch.autograd.grad(mean, parameters), draws.detach())]:
        assert [float(each) for each in gradient] == pytest.approx(slopes, rel=0.05, abs=2e-3)
        levels = exact.cdf(torch.tensor(np.asarray(drawn))).detach()
        assert stats.kstest(levels, "uniform").pvalue > 0.001


@both
def test_the_cdf_and_entropy_have_their_numerical_gradients(family, values):
    def functions(x, *parameters):
        distribution = family(*parameters)
        return distribution.cdf(x), distribution.icdf(x), distribution.entropy()

    assert torch.autograd.gradcheck(functions, tensors([0.4, *values]), eps=1e-4, atol=1e-3)


@both
@pytest.mark.filterwarnings("ignore:There is a performance drop")  # From torch's Gamma.rsample.
def test_it_expands_and_maps(family, values):
    distribution = family(*values).expand((3,)).to_event(1)
    draws = torch.vmap(lambda _: distribution.rsample(), randomness="different")(torch.zeros(5))
    assert draws.shape == (5, 3)
    assert len(draws.unique()) == 15
    assert distribution.log_prob(draws).isfinite().all()


def test_the_compiled_inverse_holds_far_into_both_tails():
    shapes, levels = np.meshgrid([0.05, 0.5, 1, 7, 300], [1e-12, 1e-4, 0.3, 0.5, 0.9, 1 - 1e-9])
    with on_device(CPU):
        found = gammaincinv(jax.numpy.asarray(shapes), jax.numpy.asarray(levels))
    np.testing.assert_allclose(found, special.gammaincinv(shapes, levels), rtol=1e-6)
