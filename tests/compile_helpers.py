"""Inputs for the compile layer's tests, and two ways to hold a function against torch."""

import jax
import pyro
import torch

from pyro_bnn.compile.backend import CPU_QUICK_HINTS, jit, on_device, to_jax, to_torch
from pyro_bnn.compile.function import compile_function
from pyro_bnn.compile.record import record
from pyro_bnn.compile.translate import evaluate

CPU = torch.device("cpu")


def real(*shape):
    return lambda: torch.randn(shape).requires_grad_()


def positive(*shape):
    return lambda: (0.5 + 2 * torch.rand(shape)).requires_grad_()


def unit(*shape):
    return lambda: (0.1 + 0.8 * torch.rand(shape)).requires_grad_()


def exactly(*values):
    return lambda: torch.tensor(values).requires_grad_()


def zero(*shape):
    return lambda: torch.zeros(shape, requires_grad=True)


def integers(high, *shape):
    return lambda: torch.randint(high, shape)


def counts(high, *shape):
    return lambda: torch.randint(high, shape).float()


def flags(*shape):
    return lambda: torch.rand(shape) < 0.5


def two_sets(makers):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return [make() for make in makers], [make() for make in makers]


def with_loss(function):
    """Put first a scalar that weighs every element of every result differently."""

    def wrapped(*inputs):
        results = function(*inputs)
        results = [results] if isinstance(results, torch.Tensor) else list(results)
        flat = torch.cat([r.reshape(-1).float() for r in results])
        return [flat @ torch.linspace(1, 1 + len(flat), len(flat)).sin(), *results]

    return wrapped


def assert_compiles(function, *makers, closes_over=()):
    """Compile and check, as a fit does. The tensors in `closes_over` are inputs too."""
    first, second = two_sets(makers)
    function = with_loss(function)
    with pyro.validation_enabled(False), torch.random.fork_rng():
        torch.manual_seed(0)
        compiled = compile_function(
            lambda *inputs: function(*inputs[: len(makers)]),
            [*first, *closes_over],
            [*second, *(tensor + 0.1 * torch.randn_like(tensor) for tensor in closes_over)],
        )
    compiled.check()
    return compiled


def run(recording, inputs, noise=None, **options):
    """The outputs of a recording, as tensors."""
    with on_device(CPU):
        arrays = [[to_jax(tensor) for tensor in group] for group in (inputs, recording.constants)]
        program = jit(
            lambda *args: evaluate(recording.graph, *args, **options), CPU, CPU_QUICK_HINTS
        )
        return [to_torch(array) for array in program(*arrays, noise)]


def assert_matches_torch(function, *makers):
    """Record at one point, and compare element by element with unrecorded torch at another."""
    function = with_loss(function)
    first, second = two_sets(makers)
    recording = record(function, first)
    expected = function(*second)
    wanted = [i for i, tensor in enumerate(second) if tensor.requires_grad]

    def loss(inputs, constants):
        outputs = evaluate(recording.graph, inputs, constants)
        return outputs[0], outputs

    with on_device(CPU):
        program = jit(jax.grad(loss, has_aux=True, allow_int=True), CPU, CPU_QUICK_HINTS)
        gradients, outputs = program(
            [to_jax(tensor) for tensor in second], [to_jax(c) for c in recording.constants]
        )
    close = {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close([to_torch(output) for output in outputs[1:]], expected[1:], **close)
    total = expected[0] + sum(0 * second[i].sum() for i in wanted)
    if wanted:
        torch.testing.assert_close(
            [to_torch(gradients[i]) for i in wanted],
            list(torch.autograd.grad(total, [second[i] for i in wanted])),
            **close,
        )
