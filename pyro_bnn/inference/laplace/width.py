"""Narrow a tuned prior until the Gaussian still predicts the rows that it was fitted to.

The evidence sees the likelihood only through its curvature at the trained weights. Where a network
fits its rows with a wide margin that curvature vanishes, although the likelihood falls steeply a
little further on; and the large weights of a pretrained network are no mode of a prior around zero.
Both give a prior so wide that the Gaussian forgets the training rows, which no real posterior does.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ...distributions.tools import unwrap
from ...model.data import Data
from ...model.dataset import Dataset
from ...model.description import Description
from ...model.parameters import Parameters
from ...model.sites import element_log_prob, run
from ...posterior.base import Posterior
from ...posterior.gaussian.trace import signature
from ...posterior.tracing.graph import TraceError

DISCRETE_LOSS = 0.05
"""The log density that a class or a count may lose to the trained network, in nats."""
CONTINUOUS_LOSS = 0.2
"""That of a real number, on whose training rows even an exact posterior adds to the noise."""
_TARGETS = 256
_MIN_ROWS = 8
_RUNS = 16
_MAX_STEP = math.log(1000)
_MAX_TRIALS = 12


class TrainingLoss:
    """What a posterior's default prediction loses to the trained network, on some training rows."""

    def __init__(self, dataset: Dataset, parameters: Parameters, values: Mapping[str, Tensor]):
        description = dataset.description
        self._sites = description.of_kind("observed")
        self._parts = [_of_rows(description, data) for data in _some_rows(dataset)]
        self._network = self._allowed = 0.0
        for part in self._parts:
            with parameters.running(0), torch.no_grad():
                messages = run(dataset.model, part.data, values)
            for name, site in self._sites.items():
                msg = messages[name]
                elements, mask = element_log_prob(msg), unwrap(msg["fn"], msg["mask"])[1]
                targets = elements.numel() if mask is None else mask.expand_as(elements).sum()
                self._network += float(elements.double().sum())
                each = DISCRETE_LOSS if site.support.is_discrete else CONTINUOUS_LOSS
                self._allowed += each * int(targets)

    def __call__(self, posterior: Callable[[Dataset], Posterior]) -> float:
        """As a multiple of what is allowed. `posterior` takes the rows as its fitted ones."""
        predictions = (
            fit.predict_fitted(name, draws=100, seed=0)
            for fit in map(posterior, self._parts)
            for name in self._sites
        )
        try:
            total = sum(float(each.log_prob(None).double().sum()) for each in predictions)
        except TraceError:  # Only sampling can predict, and `predict` says so.
            return 0.0
        return (self._network - total) / (self._allowed or math.inf)


def narrowed(log_precision: float, loss: Callable[[float], float]) -> float:
    """About the least log precision, from this one up, at which the `loss` is at most 1."""

    def excess(point: float) -> tuple[float, float]:
        """Close to linear in the point, and zero at a loss of 0.9."""
        value = loss(point)
        return point, math.log((max(value, 0) + 0.3) / 1.2) if value < 1e6 else math.log(1e6)

    slack = math.log(1.3 / 1.2)
    low, high, slope = excess(log_precision), None, 0.5
    if low[1] <= slack:
        return log_precision
    for _ in range(_MAX_TRIALS):
        if high is None:
            trial = excess(low[0] + min(low[1] / slope, _MAX_STEP))
            slope = max((low[1] - trial[1]) / (trial[0] - low[0]), 0.1)
        else:
            share = min(max(low[1] / (low[1] - high[1]), 0.2), 0.8)
            trial = excess(low[0] + share * (high[0] - low[0]))
        if -2 * slack <= trial[1] <= slack:
            return trial[0]
        low, high = (trial, high) if trial[1] > 0 else (low, trial)
    return (high or low)[0]


def _some_rows(dataset: Dataset) -> Iterator[Data]:
    """Short runs from all over the rows, which may be sorted. Those of one shape are joined."""
    description = dataset.description
    axes, count = description.rows.input_axes, description.rows.count
    if description.rows.entangled is not None or not axes:
        yield dataset.data
        return
    sites = ((description.sites[name].typical, a) for name, a in description.scored_axes.items())
    targets = sum(value.numel() // value.shape[axis] for value, axis in sites)
    wanted = min(max(_TARGETS // targets, _MIN_ROWS), count)
    runs = torch.arange(count).tensor_split(min(_RUNS, wanted))
    chosen = torch.cat([rows[: math.ceil(wanted / len(runs))] for rows in runs])
    groups, start = defaultdict(list), 0
    for block in dataset.blocks():
        end = start + description.count_rows(block)
        if len(rows := chosen[(start <= chosen) & (chosen < end)] - start):
            groups[signature(block.take(axes, rows[:1]))].append(block.take(axes, rows))
        start = end
    for first, *rest in groups.values():
        yield first.with_tensors(
            [
                torch.cat([tensor, *(each.tensors[name] for each in rest)], axes[name])
                if name in axes
                else tensor
                for name, tensor in first.tensors.items()
            ]
        )


def _of_rows(description: Description, data: Data) -> Dataset:
    rows = replace(description.rows, count=description.count_rows(data))
    return Dataset(replace(description, rows=rows), data)
