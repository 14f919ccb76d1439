"""Find the rows of a model's data, and prove by experiment that they can be scored apart."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations, islice
from typing import Any

import torch
from torch import Tensor

from ..distributions.tools import unwrap
from .bnn import BNN
from .data import Data
from .sites import Message, Sites, element_log_prob, is_deterministic
from .snapshot import without_handlers

# How many ways to choose the inputs that have rows are tried, among those of the right length.
_MAX_GUESSES = 32


@dataclass(frozen=True)
class Rows:
    count: int
    site_axes: dict[str, int]
    """The axis of the rows, in each site that has them."""
    input_axes: dict[str, int] = field(default_factory=dict)
    """The same for the model's arguments; empty unless the rows are separable."""
    entangled: str | None = None
    """Why the rows cannot be scored apart, or None if they can."""


def find_rows(
    model: Callable[..., Any],
    data: Data,
    messages: Mapping[str, Message],
    outputs: Mapping[str, int | None],
) -> Rows:
    """The rows behind the run `messages`. `outputs` are the observed sites, with known axes.

    Rows are separable if each of several parts of them gives each row the log probability that it
    had among all, and leaves every other site as it was.
    """
    lengths = {tensor.shape[0] for tensor in data.tensors.values() if tensor.dim()}
    options = {name: _row_options(messages[name], axis) for name, axis in outputs.items()}
    sizes = {size for found in options.values() for size in found}
    if not sizes:
        return Rows(1, {}, entangled="no observed site has an axis of independent rows")
    count = max(sizes & lengths or sizes)
    site_axes = {name: found[count] for name, found in options.items() if count in found}
    if count < 2:
        return Rows(count, site_axes, entangled="there is only one row")
    candidates = {
        name: tensor.shape.index(count)
        for name, tensor in data.tensors.items()
        if count in tensor.shape
    }
    # One row repeated shows what many rows hide, such as a maximum or a count of groups.
    order, few = torch.randperm(count), 3 if count == 2 else 2
    parts = [order[: min(count - 1, 11)], *(torch.full((few,), row) for row in (0, count - 1))]
    parts += [*(row.repeat(few) for row in order[:2]), torch.tensor([count - 1, 0, 0])[:few]]
    reasons, lifted = [], without_handlers(model)
    # A network's weights are drawn before it meets any row, and scoring them again takes long.
    blind = lifted.weight_names if isinstance(lifted, BNN) else []
    evidence = cache(lambda: {n: _evidence(msg) for n, msg in messages.items() if n not in blind})
    for input_axes in islice(_subsets(candidates), _MAX_GUESSES):
        try:
            axes, *_ = [
                _probe(model, data.take(input_axes, part), messages, evidence(), count, part)
                for part in parts
            ]
        except Exception as error:  # A wrong guess breaks the user's model in any way.
            reasons.append(str(error).splitlines()[0] if str(error) else repr(error))
            continue
        if any(name in axes for name in site_axes):
            return Rows(count, axes, input_axes)
        reasons.append(f"the site {next(iter(site_axes))!r} does not follow the model's arguments")
    plates = {
        frame.name
        for name in site_axes
        for frame in messages[name]["cond_indep_stack"]
        if frame.vectorized and frame.size == count
    }
    in_plates = {
        name: _row_options(msg, None)[count]
        for name, msg in messages.items()
        if any(frame.name in plates for frame in msg["cond_indep_stack"])
    }
    reason = reasons[0] if reasons else f"no argument of the model has {count} rows"
    return Rows(count, in_plates | site_axes, entangled=reason)


def _row_options(msg: Message, known: int | None) -> dict[int, int]:
    """The axes that could hold rows, by their size: axis 0 and the plates."""
    distribution = unwrap(msg["fn"])[0]
    shape = torch.broadcast_tensors(
        msg["value"], msg["value"].new_zeros(()).expand(msg["fn"].shape())
    )[0].shape
    if known is not None and known < len(shape):
        return {shape[known]: known}
    batch = len(shape) - len(msg["fn"].event_shape)
    axes = [0] if len(shape) > len(distribution.event_shape) else []
    axes += [batch + frame.dim for frame in msg["cond_indep_stack"] if frame.vectorized]
    return {shape[axis]: axis for axis in axes}


def _subsets(axes: dict[str, int]) -> Iterator[dict[str, int]]:
    for size in range(len(axes), 0, -1):
        for names in combinations(axes, size):
            yield {name: axes[name] for name in names}


def _probe(
    model: Callable[..., Any],
    part: Data,
    whole: Mapping[str, Message],
    evidence: Mapping[str, Tensor],
    count: int,
    chosen: Tensor,
) -> dict[str, int]:
    """The sites that have rows, if `part` reproduces the rows `chosen` of the run `whole`."""

    def shrunk_axis(name: str, before: torch.Size, after: torch.Size) -> int | None:
        changed = [i for i, pair in enumerate(zip(before, after, strict=False)) if len({*pair}) > 1]
        if before == after:
            return None
        if len(before) == len(after) and len(changed) == 1:
            axis = changed[0]
            if (before[axis], after[axis]) == (count, len(chosen)):
                return axis
        raise ValueError(f"the shape of the site {name!r} does not follow the number of rows")

    def cut(name: str, tensor: Tensor, shape: torch.Size) -> tuple[Tensor, int | None]:
        axis = shrunk_axis(name, tensor.shape, shape)
        return tensor if axis is None else tensor.index_select(axis, chosen.to(tensor.device)), axis

    def replay(msg: Message) -> Tensor:
        return cut(msg["name"], whole[msg["name"]]["value"], msg["fn"].shape())[0]

    with Sites(replay) as sites:
        part.call(model)
    if sites.messages.keys() != whole.keys():
        raise ValueError("the model's sites depend on the number of rows")
    axes = {}
    for name, msg in sites.messages.items():
        if name not in evidence:
            continue
        actual = _evidence(msg)
        expected, axis = cut(name, evidence[name], actual.shape)
        if axis is not None:
            axes[name] = axis
        scales = torch.as_tensor(msg["scale"]), torch.as_tensor(whole[name]["scale"])
        same_scale = _close(cut(name, scales[1], scales[0].shape)[0], scales[0])
        if not is_deterministic(msg) and not (same_scale and _close(actual, expected)):
            raise ValueError(f"the site {name!r} scores a row differently among other rows")
    return axes


def _evidence(msg: Message) -> Tensor:
    return msg["value"] if is_deterministic(msg) else element_log_prob(msg)


def _close(a: Tensor, b: Tensor) -> bool:
    # Kernels round differently by batch size; GPUs convolve in reduced precision.
    tolerance = 1e-2 if a.is_cuda or a.element_size() < 4 else 1e-3
    return torch.allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)
