"""A single pass over one trace, recorded in its turn, so that later calls run plain operators."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..single_pass.context import Context
from ..single_pass.interpreter import propagate
from ..single_pass.moments import Moments
from ..tracing.graph import Graph, Reads
from ..tracing.record import Recorder
from .head import Head, as_root
from .outputs import scale_roots
from .trace import Trace
from .weights import GaussianWeights, random_signs

Finish = Callable[[list[Moments], list[Tensor]], Any]
"""From a head's roots and fixed values to the tensors wanted."""


def stage(
    trace: Trace,
    head: Head,
    weights: GaussianWeights,
    tensors: Sequence[Tensor],
    finish: Finish,
    *,
    full: bool,
    scale: float,
    variances: Mapping[int, tuple[Tensor, int | None]] | None = None,
) -> Graph:
    """A graph from the data's `tensors`, and then any `variances`, to what `finish` makes.

    `variances` maps the position of each uncertain input to its variance and its axis of rows.
    """
    body, variances = trace.graph([head.roots, head.fixed]), variances or {}
    exact = weights.has_exact_probes and not variances
    probes = 0
    while True:
        with torch.inference_mode(False):
            moments = weights.moments(probes, exact=exact)
            values: list[Any] = [tensor.detach().clone().contiguous() for tensor in tensors]
            spreads = [variance.detach().clone() for variance, _ in variances.values()]
            signs = [_signs(probes, values[at], axis, at) for at, (_, axis) in variances.items()]
        recorder = Recorder()
        inputs = [recorder.input(tensor, Reads.DATA) for tensor in (*values, *spreads)]
        context = Context(weights.linearise, full, exact)
        with recorder.recording():
            for at, spread, sign in zip(variances, spreads, signs, strict=True):
                changes = sign * spread.sqrt() if probes else None
                values[at] = Moments(values[at], spread, probes=changes)
            roots, fixed = propagate(body, [*values, *(moments[n] for n in trace.weights)], context)
            if context.probes_wanted <= probes:
                result = finish(scale_roots(head, list(map(as_root, roots)), scale), fixed)
                return Graph(inputs, recorder.nodes(result))
        probes = context.probes_wanted


def _signs(probes: int, tensor: Tensor, rows: int | None, seed: int) -> Tensor:
    """The same for every row."""
    shape = [1 if axis == rows else size for axis, size in enumerate(tensor.shape)]
    return random_signs(probes, *shape, seed=seed + 1).to(tensor)
