"""What `compile_function` promises about inputs, graphs, precision and global state."""

import subprocess
import sys

import jax
import pytest
import torch
from compile_helpers import assert_compiles, real, run, two_sets
from torch import nn
from torch.distributions import Normal

from pyro_bnn.compile import CompileError
from pyro_bnn.compile.function import compile_function
from pyro_bnn.compile.record import record


def test_inputs_are_recognised_by_identity():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    recording = record(lambda _: [layer(x)], [layer.weight])
    weight = torch.randn(2, 3)
    torch.testing.assert_close(run(recording, [weight])[0], x @ weight.T + layer.bias)


def test_an_output_may_be_an_input_or_a_constant():
    constant = torch.arange(3.0)
    compiled = assert_compiles(lambda x, unused: [x, constant], real(3), real(2))
    assert len(compiled.constants) > 0


def record_regression(rows, slope=2):
    data = torch.randn(rows, 3)
    return record(
        lambda w, y: [Normal(slope * data @ w, 1, False).log_prob(y).sum() + torch.randn(())],
        [torch.randn(3), torch.randn(rows)],
    ).graph


def test_graphs_are_equal_for_all_data_of_one_shape():
    graph = record_regression(5)
    assert len({graph, record_regression(5)}) == 1
    assert graph != record_regression(6)
    assert graph != record_regression(5, slope=3)


def test_work_that_is_thrown_away_leaves_no_trace():
    def wasteful(x):
        torch.randn(3).mul(x).exp()
        return [x.sin()]

    x = torch.ones(3)
    assert record(wasteful, [x]).graph == record(lambda x: [x.sin()], [x]).graph


def test_work_that_is_done_twice_is_recorded_once_but_draws_are_not():
    def twice(x):
        return [(x.tanh() * torch.randn(3) + x.tanh() * torch.randn(3)).sum()]

    operators = [node.op for node in record(twice, [torch.randn(3)]).graph.nodes.values()]
    assert (operators.count("tanh"), operators.count("randn")) == (1, 2)


def test_a_scalar_from_the_data_is_an_argument():
    first, second = (
        record(lambda x, c=c: [x * c], [torch.randn(3)]) for c in torch.tensor([0.31, 7.7])
    )
    assert first.graph == second.graph
    assert [float(constant) for constant in second.constants] == pytest.approx([7.7])


def test_float32_programs_can_run_in_float64():
    def function(x, w):
        out = x.new_zeros(4, 2)
        out[:] = (x @ w).tanh().to(x.dtype)
        density = Normal(out, w.exp().sum(), False).log_prob(x[:, :2])
        return [density, (x + 1e-9) - x, nn.functional.layer_norm(x, (3,)).sum(0, dtype=x.dtype)]

    inputs, _ = two_sets([real(4, 3), real(3, 2)])
    results = run(record(function, inputs), inputs, floats=torch.float64)
    expected = function(*(tensor.double() for tensor in inputs))
    torch.testing.assert_close(results, expected, rtol=1e-12, atol=1e-14)


def test_draws_are_made_in_float64_too():
    recording = record(lambda: [torch.randn(9)], [])
    (drawn,) = run(recording, [], jax.random.key(0), floats=torch.float64)
    assert (drawn != drawn.float().double()).all()


def settings():
    return (
        torch.backends.mkldnn.enabled,
        torch.backends.cudnn.enabled,
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        jax.config.jax_enable_x64,
    )


def test_settings_and_inputs_are_left_as_they_were():
    (x,), others = two_sets([real(3)])
    values, address, steps = x.tolist(), x.data_ptr(), iter(range(2))
    with torch.no_grad():
        before = settings()
        compile_function(lambda x: [x.sin().sum()], [x], others).check()
        with pytest.raises(CompileError):  # In the second run, while the inputs are swapped.
            compile_function(lambda x: [x.data.zero_() if next(steps) else x], [x], others)
        assert settings() == before
    assert (x.tolist(), x.data_ptr(), x.grad) == (values, address, None)


BASIC_PATH = """
import sys
import torch
from torch.distributions import Normal, kl_divergence
from pyro_bnn.compile.function import compile_function

def loss(loc, x):
    guide = Normal(loc, torch.nn.functional.softplus(loc), False)
    mean = torch.nn.functional.linear(x, guide.rsample(), loc[0]).tanh()
    divergence = kl_divergence(guide, Normal(0.0, 1.0, False))
    return [divergence.sum() - Normal(mean, 0.1, False).log_prob(x).sum()]

def inputs():
    return [torch.randn(2, 2, requires_grad=True), torch.randn(5, 2)]

torch.manual_seed(0)
compile_function(loss, inputs(), inputs()).check()
print("torch._dynamo" in sys.modules)
"""


def test_the_basic_path_does_not_import_dynamo():
    assert subprocess.check_output([sys.executable, "-c", BASIC_PATH], text=True) == "False\n"
