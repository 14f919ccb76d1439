import jax
import numpy as np
import torch
from compile_helpers import CPU
from scipy import stats

from pyro_bnn.compile.backend import on_device
from pyro_bnn.compile.function import compile_function
from pyro_bnn.compile.keys import random_key


def test_the_bits_are_those_of_splitmix64():
    def mix(z):
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    with on_device(CPU):
        from_zero, from_five = (jax.random.bits(random_key(s), (3,), "uint64") for s in (0, 5))
    assert from_zero.tolist()[0] == 0xE220A8397B1DCDAF  # The generator's known first output.
    assert from_five.tolist() == [mix((mix(5) + i * 0x9E3779B97F4A7C15) % 2**64) for i in (1, 2, 3)]


def test_derived_keys_give_independent_normals():
    with on_device(CPU):
        key = random_key(1)
        fold = jax.random.fold_in
        keys = [key, random_key(2), *jax.random.split(key, 4)]
        keys += [fold(fold(key, step), node) for step in range(4) for node in range(4)]
        draws = np.stack([jax.random.normal(each, (20_000,), "float32") for each in keys])
    assert stats.kstest(draws.reshape(-1), "norm").pvalue > 0.01
    shifted = np.concatenate([draws[:, 1:], draws[:, :-1]])
    assert np.abs(np.corrcoef(shifted) - np.eye(len(shifted))).max() < 0.035


def test_the_log_and_square_of_an_exponential_skip_it():
    def function(x):
        return [(x.exp().log() * x.exp().square()).sum()]

    program = compile_function(function, [torch.randn(4).requires_grad_()], [torch.randn(4)])
    program.check()
    assert not program.graph.operators & {"exp", "log", "pow"}
