"""Made-up rows that stand in for the fitted ones, so that a file holds no training data."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...model.data import Data, as_called
from ...model.dataset import Dataset

_ROWS = 5
_MAX_COLUMNS = 10_000
_MAX_LABELS = 1024


class NotPlain(TypeError):
    """An argument of the model is an object that JSON and tensors cannot hold."""


def made_up(dataset: Dataset, few: int | None = None) -> Iterator[Data]:
    """Arguments with the shapes, types and ranges of the real ones: `few` rows, and then all."""
    description, data = dataset.description, dataset.data
    axes, count = description.rows.input_axes, description.count_rows(data)
    few = few or _ROWS
    for rows in [few, count] if description.obstacle is None and count > few else [count]:
        generator = torch.Generator().manual_seed(0)
        yield data.with_tensors(
            [_like(t, axes.get(name), rows, generator) for name, t in data.tensors.items()]
        )


def _like(tensor: Tensor, axis: int | None, rows: int, generator: torch.Generator) -> Tensor:
    """Values between the least and the greatest of each column of a table, or else of all."""
    if tensor.numel() <= 1:
        return tensor  # A setting, such as a noise scale.
    real = tensor.movedim(axis or 0, 0)
    shape = (len(real) if axis is None else rows, *real.shape[1:])
    is_table = real.dim() == 2 and len(real) > 2 and real.shape[1] <= _MAX_COLUMNS
    columns = real if is_table else real.reshape(-1, 1)
    if columns.is_floating_point() and not columns.isfinite().all():
        columns = columns.nan_to_num(0, 0, 0)
    low, high = (each.cpu().double() for each in columns.aminmax(dim=0))
    share = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
    first = columns[: 2**16].cpu().double()
    whole = (first == first.round()).all(0)
    values = low + share * (high - low + whole)
    values = torch.where(whole, values.floor(), values).clamp(low, high)
    by_column = values.view(-1, columns.shape[1])
    by_column[0], by_column[-1] = high, low
    if whole.all() and len(labels := first.unique()) <= _MAX_LABELS:
        # Labels may leave gaps, as between an ignore_index and the classes.
        nearest = labels[torch.bucketize(values, labels).clamp(max=len(labels) - 1)]
        values = torch.where((values == low) | (values == high), values, nearest)
    totals = first.sum(1)
    if is_table and shape[1] > 1 and first.min() >= 0 and totals.std() < 1e-5 * totals[0]:
        # One-hot rows, counts or shares: each row must keep that total.
        ones = torch.nn.functional.one_hot(share.argmax(1), shape[1])
        values = totals[0] * (ones if whole.all() else share / share.sum(1, keepdim=True))
    return values.movedim(0, axis or 0).contiguous().to(tensor)


def encode(data: Data) -> dict[str, Any]:
    args, kwargs = data.call(lambda *args, **kwargs: (args, kwargs))
    return {"args": list(map(_encode, args)), "kwargs": {k: _encode(v) for k, v in kwargs.items()}}


def decode(record: dict[str, Any]) -> Data:
    kwargs = {name: _decode(value) for name, value in record["kwargs"].items()}
    return as_called(list(map(_decode, record["args"])), kwargs)


def _encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Tensor) and value.layout != torch.strided:
        raise NotPlain("a sparse tensor")
    if value is None or isinstance(value, Tensor | bool | int | float | str):
        return value
    if isinstance(value, dict):
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return list(map(_encode, value))
    raise NotPlain(type(value).__name__)


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        return {_decode(key): _decode(item) for key, item in value["dict"]}
    return tuple(map(_decode, value)) if isinstance(value, list) else value
