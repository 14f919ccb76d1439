"""Pad rows to a common length, so that fits to a growing dataset record the same program.

The padding repeats the first row, where the model is sure to be defined, at a weight of zero.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..distributions.tools import unwrap
from ..guides import Guide
from ..model.data import Data
from ..model.description import Description
from ..model.parameters import Parameters
from ..model.sites import Message, total_log_prob
from ..objectives.elbo import run_guide


def bucket(rows: int) -> int:
    """The length that `rows` are padded to: a multiple of 64, with four rungs to a doubling."""
    rung = max(64, 1 << max(rows.bit_length() - 3, 0))
    return -(-rows // rung) * rung


def pad(description: Description, data: Data, length: int) -> tuple[Data, Tensor]:
    """`data` with `length` rows, and which of them are real."""
    positions = torch.arange(length)
    real = positions < description.count_rows(data)
    return data.take(description.rows.input_axes, positions * real), real


def blind_to_padding(
    guide: Callable[..., Any], axes: Mapping[str, int], weights: Tensor
) -> Callable[..., Any]:
    """For a guide that runs its model on the rows, a twin whose model masks those of no weight.

    The twin shares the parameters, and keeps to itself whatever it remembers of the rows.
    """
    if not _reads_rows(guide):
        return guide
    twin: Any = copy.copy(guide)
    twin._model = (_MaskRows(axes, weights > 0)(twin.model),)
    return twin


def can_pad(guide: Callable[..., Any], description: Description, parameters: Parameters) -> bool:
    """Whether the model scores its rows apart, and a trial shows that the guide ignores padding."""
    from ..objectives.compiling import nudged  # This imports JAX.

    if description.obstacle is not None:
        return False
    rows = description.count_rows(description.sample)

    def outcome(length: int) -> list[Tensor]:
        data, real = pad(description, description.sample, length)
        weights = real.to(parameters.learned[0])
        with parameters.running(0), torch.enable_grad():
            sites = run_guide(blind_to_padding(guide, description.scored_axes, weights), data)
            return [t for msg in sites.values() for t in (msg["value"], total_log_prob(msg))]

    with parameters.running(0):  # A parameter at zero could hide what the guide reads.
        parameters = parameters.with_values({n: nudged(v) for n, v in parameters.values.items()})
    # Sums over more rows round differently. A guide that reads no rows has no such excuse.
    tolerance = 1e-3 if _reads_rows(guide) else 0.0
    try:
        pairs = zip(outcome(rows), outcome(2 * rows + 1), strict=True)
        return all(a.shape == b.shape and _close(a, b, tolerance) for a, b in pairs)
    except Exception:  # Another number of rows may break the user's guide in any way.
        return False


def _close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    return bool((a.double() - b.double()).norm() <= tolerance * a.double().norm())


def _reads_rows(guide: Callable[..., Any]) -> bool:
    return isinstance(guide, Guide) and guide.needs_all_rows


class _MaskRows(pyro.poutine.messenger.Messenger):
    """`poutine.mask`, for rows that may also lie inside a site's event."""

    def __init__(self, axes: Mapping[str, int], real: Tensor) -> None:
        super().__init__()
        self.axes, self.real = axes, real

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.axes:
            fn = msg["fn"]
            element, mask = unwrap(fn)
            dims = max(msg["value"].dim(), len(fn.shape())) - len(element.event_shape)
            real = self.real.reshape(-1, *[1] * (dims - self.axes[msg["name"]] - 1))
            masked = dist.MaskedDistribution(element, real if mask is None else real & mask)
            msg["fn"] = masked.to_event(len(fn.event_shape) - len(element.event_shape))
