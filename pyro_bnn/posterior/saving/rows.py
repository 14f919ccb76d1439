"""Recognise the fitted rows from a few sums, which rounding on another machine leaves alone."""

import math
from typing import Any

import torch

from ...model.dataset import Dataset

_LOADER_ROWS = 2000
"""A loader may be far too slow to pass over, so only so many of its rows are read."""
_FREQUENCIES = (0.0, 1.0, 2.0, 2.718281828)
"""Part of the saved format."""
_TOLERANCE = 1e-5


def summarise(dataset: Dataset, read: int | None = None) -> dict[str, Any]:
    """For each tensor's first rows `x`: `‖x‖`, and `Σ x[i] cos(f i)` at each frequency `f`."""
    description, done = dataset.description, 0
    count, axes = description.rows.count, description.rows.input_axes
    read = read or (count if dataset.loader is None else min(count, _LOADER_ROWS))
    sums: dict[str, torch.Tensor] = {}
    sizes: dict[str, int] = {}
    for block in dataset.blocks():
        for name, tensor in block.tensors.items():
            if tensor.layout != torch.strided:
                tensor = tensor.to_sparse_coo().coalesce().values()
            elif name in axes:
                tensor = tensor.movedim(axes[name], 0)[: read - done]
            if done and name not in axes:
                continue
            flat, start = tensor.flatten().cpu().double().nan_to_num(0, 0, 0), sizes.get(name, 0)
            places = torch.arange(start, start + len(flat), dtype=flat.dtype, device="cpu")
            terms = [flat @ flat, *(flat @ (f * places).cos() for f in _FREQUENCIES)]
            sums[name], sizes[name] = sums.get(name, 0) + torch.stack(terms), start + len(flat)
        done += description.count_rows(block)
        if done >= read:
            break
    tensors = {
        name: {"size": sizes[name], "norm": math.sqrt(squares), "sums": rest}
        for name, each in sums.items()
        for squares, *rest in [each.tolist()]
    }
    return {"count": count, "read": read, "tensors": tensors}


def require_same_rows(saved: dict[str, Any], dataset: Dataset) -> None:
    if reason := difference(saved, summarise(dataset, saved["read"])):
        raise ValueError(reason)


def difference(saved: dict[str, Any], found: dict[str, Any]) -> str | None:
    """Why the rows of the summary `found` are not those of `saved`, or None if they are."""
    if found["count"] != saved["count"]:
        return f"data has {found['count']:,} rows, but {saved['count']:,} were fitted"
    for name, fitted in saved["tensors"].items():
        if not any(_same(fitted, each) for each in found["tensors"].values()):
            return (
                f"data does not hold the rows that were fitted: {name} has other values, or "
                "another order"
            )
    return None


def _same(a: dict[str, Any], b: dict[str, Any]) -> bool:
    # A shift of every value adds up in the plain sum alone.
    slack = [math.sqrt(a["size"]), 1, 1, 1, 1]
    pairs = zip([*a["sums"], a["norm"]], [*b["sums"], b["norm"]], slack, strict=True)
    return a["size"] == b["size"] and all(
        abs(x - y) <= _TOLERANCE * a["norm"] * times for x, y, times in pairs
    )
