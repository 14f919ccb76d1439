from functools import cache

import pytest
import torch
from torch import nn

import pyro_bnn as bnn
from pyro_bnn.compile import CompileError
from pyro_bnn.compile.backend import on_device
from pyro_bnn.compile.record import record
from pyro_bnn.inference import compiled_engine
from pyro_bnn.inference.payoff import require_faster

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("layer", "small", "large", "reason"),
    [
        (nn.Conv2d(8, 1, 5), (2, 8, 12, 12), (24, 8, 32, 32), "convolutions of this size"),
        (nn.GRU(1, 2), (4, 2, 1), (40, 2, 1), "unrolled recurrence"),
        (nn.LSTM(1, 64), (4, 2, 1), (140, 64, 1), "LSTM of this size|unrolled recurrence"),
    ],
    ids=["convolution", "GRU", "LSTM"],
)
def test_only_small_layers_are_worth_compiling(layer, small, large, reason):
    def graph(shape):
        return record(lambda x: [layer(x)[0].sum()], [torch.zeros(shape)]).graph

    with on_device(CPU):
        require_faster(graph(small), CPU)
        with pytest.raises(CompileError, match=reason):
            require_faster(graph(large), CPU)


def test_a_short_fit_does_not_repay_a_large_program():
    net = nn.Sequential(*(nn.Tanh() for _ in range(700)))
    graph = record(lambda x: [net(x)], [torch.zeros(())]).graph
    require_faster(graph, CPU, 5000)
    with pytest.raises(CompileError, match="100 steps would not repay"):
        require_faster(graph, CPU, 100)


def test_particles_in_turns_are_those_side_by_side(monkeypatch):
    model = bnn.BNN(nn.Conv1d(1, 1, 2, bias=False), bnn.likelihoods.Gaussian(1.0))
    x, y = torch.randn(6, 1, 3), torch.randn(6, 1, 2)

    def losses():
        fit = bnn.svi(model, bnn.guides.MeanField(model), x, y, steps=20, particles=5, seed=0)
        assert fit.diagnostics.engine == "compiled"
        return fit.history["loss"].to_numpy()

    in_turns = losses()
    monkeypatch.setattr(compiled_engine, "prefers_turns", lambda *_: False)
    monkeypatch.setattr(compiled_engine, "_loop", cache(compiled_engine._loop.__wrapped__))
    assert in_turns == pytest.approx(losses(), rel=1e-4)
