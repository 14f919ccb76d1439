"""Whether compiling a fit pays. Only shapes decide, so a seeded fit always gets one engine."""

import math

import torch

from ..compile import CompileError
from ..compile.graph import Graph, Node, Ref
from ..compile.operators.windows import CACHED_PATCHES, count_patches, suits_slices

_MAX_OPERATORS = 20_000
# Compiling an operator takes about as long as running it so many times in torch. A small program is
# compiled anyway: that costs a few seconds at most, and the next fit reuses it.
_REPAYING_STEPS, _QUICK_OPERATORS = 600, 600
# XLA's time to compile an unrolled recurrence grows as the square of its length.
_MAX_CELLS = 32
_CELLS = ("unsafe_split", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell")
# Steps times rows times units. Beyond it, torch's fused LSTM gains more than Python costs.
_MAX_STATES = 2**19


def require_faster(graph: Graph, device: torch.device, steps: int | None = None) -> None:
    """Raise `CompileError` where torch would finish `steps` sooner. Call it inside `on_device`."""
    nodes = graph.nodes.values()
    if len(nodes) > _MAX_OPERATORS:
        raise CompileError(f"its {len(nodes):,} operators would take too long to compile")
    if steps is not None and steps < _REPAYING_STEPS and len(nodes) > _QUICK_OPERATORS:
        raise CompileError(f"{steps:,} steps would not repay compiling {len(nodes):,} operators")
    if sum(node.op in _CELLS for node in nodes) > _MAX_CELLS:
        raise CompileError("its unrolled recurrence would take too long to compile")
    for node in nodes if device.type == "cpu" else ():
        if node.op == "convolution" and _is_large_convolution(graph, node):
            raise CompileError("on a CPU, torch runs convolutions of this size faster than XLA")
        if node.op == "mkldnn_rnn_layer" and math.prod(_shape(node)) > _MAX_STATES:
            raise CompileError("on a CPU, torch runs an LSTM of this size faster than XLA")


def prefers_turns(graph: Graph, device: torch.device) -> bool:
    """Whether particles are quicker one after another than side by side."""
    return device.type == "cpu" and "convolution" in graph.operators


def _is_large_convolution(graph: Graph, node: Node) -> bool:
    operands: tuple[Ref, ...] = node.args[:2]
    x, weight = (_shape(graph.nodes[ref.node], ref.part) for ref in operands)
    patches = count_patches(_shape(node), weight, x[1])
    return patches > CACHED_PATCHES or not suits_slices(weight[2:])


def _shape(node: Node, part: int = 0) -> tuple[int, ...]:
    spec = node.results[part]
    assert spec is not None
    return spec.shape
