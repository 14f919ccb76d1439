"""What cannot be compiled faithfully is refused, and what can is let through."""

import copy
import random

import numpy as np
import pytest
import torch
from compile_helpers import assert_compiles, positive, real
from torch import nn
from torch.nn import functional as F

from pyro_bnn.compile import CompileError
from pyro_bnn.compile.function import compile_function
from pyro_bnn.compile.record import record


def through_a_buffer(x):
    buffer = torch.zeros(3)
    buffer[1] = x[0] > 0
    return x * buffer.tolist()[1]


def swallowing_the_refusal(x):
    try:
        return x * float(x[0] > 0)
    except RuntimeError:
        return x


# The inputs are positive, so most of these read the same value in both runs.
READS = {
    "item": lambda x: x * (x[0] > 0).item(),
    "numpy": lambda x: x * torch.from_numpy((x > 0).numpy()),
    "asarray": lambda x: x * float(np.asarray(x.detach()).min() > 0),
    "dlpack": lambda x: x * torch.tensor(np.from_dlpack(x > 0).tolist()),
    "tolist": lambda x: x * (x > 0).tolist()[0],
    "tensor of tensors": lambda x: x[:2] * torch.tensor([x[0] > 0, x[1] > 0]),
    "as_tensor of tensors": lambda x: x * torch.as_tensor([[x[0] > 0]]),
    "new_tensor of tensors": lambda x: x * x.new_tensor(data=[x[0] > 0]),
    "Tensor of tensors": lambda x: x * torch.Tensor([x[0].detach().sign()]),
    "deepcopy": lambda x: x * copy.deepcopy(x > 0),
    "if": lambda x: x if x.sum() > 0 else -x,
    "if on a draw": lambda x: x if torch.rand(()) < 2 else -x,
    "equal": lambda x: x * torch.equal(x, x),
    "allclose": lambda x: x * torch.allclose(x, x),
    "slice bound": lambda x: x[: (x > 0).sum()],
    "one_hot of unknown width": lambda x: x[:, None] * F.one_hot((x > 0).long()),
    "through a buffer": through_a_buffer,
    "swallowed": swallowing_the_refusal,
}


@pytest.mark.parametrize("name", READS)
def test_python_may_not_read_a_changing_value(name):
    with pytest.raises(CompileError, match="Python code reads a tensor"):
        assert_compiles(READS[name], positive(3))


def assigned_under_another_mask(x):
    y = x.clone()
    y[x > 1] = x[x.flip(0) > 1]
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0],
        lambda x: x[x > 0].sum(),
        lambda x: x * len(x[x > 0]),
        lambda x: x * x[x > 0].shape[0],
        lambda x: x[None][:, x > 0],
        lambda x: x.masked_select(x > 0),
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        assigned_under_another_mask,
    ],
)
def test_shapes_may_not_depend_on_values(function):
    with pytest.raises(CompileError, match="depends on changing values"):
        record(lambda x: [function(x)], [torch.arange(1.0, 4.0)])


def test_copying_under_a_changing_mask_compiles():
    def copy_rows(x, y):
        result, mask = y.sin(), x[:, 0] > 0
        result[mask] = x[mask]
        return result

    assert_compiles(copy_rows, real(6, 2), real(6, 2))


def test_a_draw_elsewhere_during_one_recording_is_not_blamed_on_the_function():
    calls = []

    def function(x):
        calls.append(random.random() if len(calls) == 1 else None)  # As another thread might.
        return 2 * x

    assert_compiles(function, real(3))


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: random.random() < 2, "NumPy or Python"),
        (lambda: float(np.random.rand() < 2), "NumPy or Python"),
        (lambda: torch.from_numpy(np.random.default_rng().random(3)), "different programs"),
        (lambda: torch.randn(3, generator=torch.Generator().manual_seed(0)), "of its own"),
        (lambda: torch.manual_seed(0) and torch.rand(3), "seeds torch"),
    ],
)
def test_draws_that_jax_would_not_repeat_are_refused(draw, message):
    with pytest.raises(CompileError, match=message):
        assert_compiles(lambda x: x * draw(), real(3))


def test_python_state_that_changes_is_refused():
    steps = iter(range(1, 9))
    with pytest.raises(CompileError, match="different programs"):
        assert_compiles(lambda x: x * next(steps), real(3))


def doubling(slope):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return 2 * x

        @staticmethod
        def backward(context, gradient):
            return slope * gradient

    return Double.apply


def hooked(x):
    y = 2 * x
    y.register_hook(torch.neg)
    return y


@pytest.mark.parametrize("function", [doubling(2.1), hooked])
def test_a_gradient_of_the_users_own_is_refused(function):
    with pytest.raises(CompileError, match="gradient differs"):
        assert_compiles(function, real(3))


def test_a_custom_function_with_the_true_gradient_compiles():
    assert "mul" in assert_compiles(doubling(2), real(3)).graph.operators


@torch.library.custom_op("tests::neg", mutates_args=())
def namesake(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: torch.linalg.eigvalsh(x), "eigh"),
        (lambda x: torch.special.zeta(x + 1, 2), "zeta"),
        (lambda x: x * torch.poisson(torch.ones(3)), "poisson"),
        (lambda x: torch.distributions.Dirichlet(x, validate_args=False).rsample(), "dirichlet"),
        (lambda x: torch.neg(x.detach(), out=torch.empty(3, 3)), "neg.out"),
        (lambda x: x.to_sparse().to_dense(), "sparse"),
        (lambda x: F.max_pool1d(x, 2, return_indices=True)[1], "max_pool2d_with_indices"),
        (lambda x: x.detach().view(torch.int32), "view"),
        (lambda x: namesake(x.detach()), "tests.neg"),
    ],
)
def test_an_unknown_operator_is_named(function, name):
    with pytest.raises(CompileError, match=name):
        assert_compiles(function, positive(3, 3))


NORM = nn.BatchNorm1d(3)


def assign_data(x, kept):
    kept.data = x.detach()


@pytest.mark.parametrize(
    "change",
    [
        lambda x, kept: x.mul_(2),
        lambda x, kept: x.data[0].zero_(),
        lambda x, kept: x.unsqueeze_(0),
        lambda x, kept: kept.add_(1),
        lambda x, kept: kept[1:].copy_(x[1:]),
        lambda x, kept: kept.normal_(),
        lambda x, kept: F.batch_norm(x.expand(2, 3), kept, kept, training=True),
        lambda x, kept: NORM(x.expand(2, 3)),
        assign_data,
    ],
)
def test_a_lasting_change_is_refused_before_it_happens(change):
    x, kept = torch.arange(1.0, 4.0), torch.ones(3)

    def function(x):
        change(x, kept)
        return [x.sum()]

    with pytest.raises(CompileError, match="changes"):
        compile_function(function, [x], [x + 1])
    assert x.tolist() == [1, 2, 3]
    assert kept.tolist() == [1, 1, 1]
    assert NORM.num_batches_tracked == 0


def test_a_result_that_is_not_finite_cannot_be_checked():
    with pytest.raises(CompileError, match="not finite"):
        assert_compiles(lambda x: (-x).log(), positive(3))


GROUP = torch.tensor([0, 2, 1, 2])


def test_python_may_read_constants():
    def by_group(x):
        totals = torch.zeros(int(GROUP.max()) + 1).index_add(0, GROUP, x)
        if torch.zeros_like(x).any() or len(GROUP.unique()) != 3:
            return -totals
        return totals * sum(GROUP.tolist()) + x[GROUP == 2].sum() + GROUP.numpy().mean()

    assert "neg" not in assert_compiles(by_group, real(4)).graph.operators
