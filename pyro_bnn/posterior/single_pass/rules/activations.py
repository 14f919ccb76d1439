"""The moments of an elementwise function of one Gaussian tensor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...tracing.graph import Node, named_arguments
from ..moments import Moments, combine, over_probes, widened, with_variance
from .norms import linearised

# Gauss-Hermite quadrature on nine points, less the one at the mean.
_NODES, _WEIGHTS = (np.delete(each, 4) for each in np.polynomial.hermite_e.hermegauss(9))
_WEIGHTS = _WEIGHTS / math.sqrt(2 * math.pi)
# These are not finite everywhere, and a Gaussian reaches everywhere.
_PARTIAL = {
    *("acos", "acosh", "asin", "atanh", "digamma", "div", "erfinv", "lgamma", "log", "log10"),
    *("log1p", "log2", "logit", "pow", "reciprocal", "rsqrt", "sqrt", "xlogy"),
}


class Matched(NamedTuple):
    mean: Tensor
    variance: Tensor
    slope: Tensor
    """The expected derivative, which gives the covariance with anything else (Stein's lemma)."""


def matched(source: Node, nodes: Sequence[Node], read: Callable[[Node], Any]) -> Moments:
    """The last of `nodes`, which are all elementwise and have no uncertain operand but `source`."""
    value: Moments = read(source)
    tiny = torch.finfo(value.variance.dtype).tiny
    mean, floor = widened(value.mean), widened(value.variance).clamp_min(tiny)
    found = _closed_form(nodes[0], mean, floor) if len(nodes) == 1 else None
    if found is None:
        found = _by_quadrature(source, nodes, read, mean, floor.sqrt())
    found = Matched(*(part.to(nodes[-1].dtype) for part in found))
    if any(node.name in _PARTIAL for node in nodes):
        linear, finite = linearised(source, nodes, read), found.variance.isfinite()
        found = Matched(
            found.mean.where(finite, linear.mean),
            found.variance.where(finite, linear.variance),
            found.slope.where(finite, 0),
        )
    result = with_variance(combine(found.mean, [(value, found.slope)]), found.variance)
    gain = (
        (found.variance / floor).sqrt().copysign(found.slope).to(found.mean)
    )  # Probes keep their size.
    return replace(result, probes=over_probes(lambda change: change * gain, value))


def _closed_form(node: Node, mean: Tensor, variance: Tensor) -> Matched | None:
    """Quadrature is poor at a kink, and in the tail of an exponential."""
    if node.name == "relu":
        return _ramp(mean, variance)
    if node.name == "exp":
        centre = (mean + variance / 2).exp()
        return Matched(centre, centre.square() * variance.expm1(), centre)
    if node.name not in ("abs", "clamp", "clamp_max", "clamp_min", "hardtanh", "leaky_relu"):
        return None
    named = named_arguments(node.op, node.args, node.kwargs)
    if node.name in ("abs", "leaky_relu"):
        leak, up = named.get("negative_slope", -1.0), _ramp(mean, variance)
        return Matched(
            leak * mean + (1 - leak) * up.mean,
            (leak**2 + 2 * leak * (1 - leak) * up.slope) * variance + (1 - leak) ** 2 * up.variance,
            leak + (1 - leak) * up.slope,
        )
    low, high = named.get("min", named.get("min_val")), named.get("max", named.get("max_val"))
    if isinstance(low, Node) or isinstance(high, Node):
        return None
    return _clamp(
        mean, variance, -math.inf if low is None else low, math.inf if high is None else high
    )


def _ramp(mean: Tensor, variance: Tensor) -> Matched:
    """ReLU, in few operators. Past 8 standard deviations the tails would only be denormal."""
    spread, zero = variance.sqrt(), mean.new_zeros(())
    z = torch.addcdiv(zero, mean, spread, value=-math.sqrt(0.5)).clamp(-6.0, 6.0)
    twice = z.erfc()  # The probability of a positive input, doubled.
    density = torch.addcmul(zero - math.log(2 * math.pi) / 2, z, z, value=-1).exp()
    first = torch.addcmul(density * spread, mean, twice, value=0.5)
    second = torch.addcmul((mean - first) * first, variance, twice, value=0.5)
    return Matched(first, second.relu(), twice * 0.5)


def _clamp(mean: Tensor, variance: Tensor, low: float, high: float) -> Matched:
    """In standard units about the clamped mean, so that nothing large cancels."""
    spread, centre = variance.sqrt(), mean.clamp(low, high)
    a, b, c = (((edge - mean) / spread).clamp(-8.0, 8.0) for edge in (low, high, centre))
    below, above = torch.special.ndtr(a), torch.special.ndtr(-b)
    at_a, at_b = ((-z * z / 2).exp() / math.sqrt(2 * math.pi) for z in (a, b))
    inside = (1 - below - above).relu()
    first = (a - c) * below + (b - c) * above + at_a - at_b - c * inside
    second = (a - c) ** 2 * below + (b - c) ** 2 * above + (1 + c * c) * inside
    second = second + (a - 2 * c) * at_a - (b - 2 * c) * at_b
    return Matched(centre + spread * first, variance * (second - first * first).relu(), inside)


def _by_quadrature(
    source: Node, nodes: Sequence[Node], read: Callable[[Node], Any], mean: Tensor, spread: Tensor
) -> Matched:
    shape = nodes[-1].shape

    def function(points: Tensor) -> Tensor:
        known = {source: points}
        for node in nodes:
            args, kwargs = node.arguments(lambda each: known[each] if each in known else read(each))
            op: Any = _tanh if node.name == "tanh" else node.op
            known[node] = op(*args, **kwargs)
        return known[nodes[-1]]

    # Offsets from the value at the mean keep their digits where the variance is small.
    points, centre = mean.new_tensor(_NODES).reshape(-1, *[1] * len(shape)), function(mean)
    offsets = function(torch.addcmul(mean, points, spread)) - centre
    weights = offsets.new_tensor(_WEIGHTS)

    def average(weights: Tensor, values: Tensor) -> Tensor:
        return torch.mm(weights[None], values.flatten(1) if shape else values[:, None]).reshape(
            shape
        )

    first = average(weights, offsets)
    slope = average(weights * offsets.new_tensor(_NODES), offsets) / spread
    variance = torch.addcmul(average(weights, offsets * offsets), first, first, value=-1)
    return Matched(first + centre, variance.relu(), slope)


def _tanh(x: Tensor) -> Tensor:
    """On a CPU, torch's own can be ten times slower than its sigmoid."""
    return (x * 2.0).sigmoid() * 2.0 - 1.0
