"""Random operators: the same results as torch on its noise, and the right law on JAX's."""

import jax
import pytest
import torch
from compile_helpers import assert_compiles, positive, run
from scipy import stats

from pyro_bnn.compile import CompileError
from pyro_bnn.compile.operators import RANDOM
from pyro_bnn.compile.record import record

# Each takes a tensor of 0.3s, which gives the shape and sometimes a parameter.
DRAWS = {
    "randn": lambda x: torch.randn(x.shape),
    "randn_like": torch.randn_like,
    "normal_": lambda x: torch.empty_like(x).normal_(),
    "normal_ with a mean": lambda x: torch.empty_like(x).normal_(2),
    "normal_ with both": lambda x: torch.empty_like(x).normal_(2, 3),
    "normal of tensors": lambda x: torch.normal(x + 1, x),
    "normal of a mean": lambda x: torch.normal(x),
    "normal of a scale": lambda x: torch.normal(2, x),
    "normal of a size": lambda x: torch.normal(2, 3, x.shape),
    "rand": lambda x: torch.rand(x.shape),
    "rand_like": torch.rand_like,
    "uniform_": lambda x: torch.empty_like(x).uniform_(-2, 5),
    "exponential_": lambda x: torch.empty_like(x).exponential_(3),
    "cauchy_": lambda x: torch.empty_like(x).cauchy_(1, 2),
    "bernoulli": torch.bernoulli,
    "bernoulli of a number": lambda x: torch.bernoulli(x.detach(), 0.8),
    "bernoulli_": lambda x: x.clone().bernoulli_(),
    "bernoulli_ of a number": lambda x: x.clone().bernoulli_(0.8),
    "bernoulli_ of a tensor": lambda x: torch.ones_like(x).bernoulli_(x.detach()),
    "randint": lambda x: torch.randint(4, x.shape),
    "randint from a bound": lambda x: torch.randint(-2, 3, x.shape),
    "randperm": lambda x: torch.randperm(len(x))[: len(x) // 2],
    "dropout": lambda x: torch.nn.functional.dropout(torch.ones_like(x), 0.2),
    "native_dropout": lambda x: torch.native_dropout(x, 0.2, True)[0],
    "small gamma": torch._standard_gamma,
    "large gamma": lambda x: torch._standard_gamma(20 * x),
}


def draw_all(x):
    return [draw(x) for draw in DRAWS.values()]


@pytest.fixture(scope="module")
def samples():
    """From each name to torch's draws and two of JAX's, made by two nodes on one key."""
    x = torch.full((4000,), 0.3)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        recording = record(lambda x: draw_all(x) + draw_all(x), [x])
    ours = run(recording, [x], jax.random.key(0))
    return {
        name: (recording.outputs[i], ours[i], ours[len(DRAWS) + i]) for i, name in enumerate(DRAWS)
    }


def test_every_entry_is_reached():
    assert set(RANDOM) <= record(draw_all, [torch.full((2,), 0.3)]).graph.operators


def test_results_and_gradients_on_torchs_noise():
    assert_compiles(lambda x: draw_all(x / 3), positive(6))


@pytest.mark.parametrize("name", DRAWS)
def test_draws_have_torchs_law_and_are_independent(samples, name):
    torchs, ours, again = samples[name]
    assert ours.dtype == torchs.dtype
    assert stats.ks_2samp(torchs, ours, method="asymp").pvalue > 1e-4
    assert stats.spearmanr(ours, again).pvalue > 1e-4
    assert stats.spearmanr(ours[1:], ours[:-1]).pvalue > 1e-4


def test_a_permutation_repeats_nothing(samples):
    drawn = samples["randperm"][1]
    assert len(drawn.unique()) == len(drawn)


def test_the_key_decides_the_draws():
    recording = record(lambda: [torch.randn(3)], [])
    first, same, other = (run(recording, [], jax.random.key(seed))[0] for seed in (0, 0, 1))
    assert torch.equal(first, same)
    assert not torch.equal(first, other)


def test_drawing_needs_noise():
    with pytest.raises(CompileError, match="draws random numbers"):
        run(record(lambda: [torch.randn(3)], []), [])


def test_a_generator_of_the_functions_own_is_refused():
    with pytest.raises(CompileError, match="Generator"):
        record(lambda: [torch.randperm(3, generator=torch.Generator().manual_seed(0))], [])
