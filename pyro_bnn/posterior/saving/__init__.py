"""Save a posterior, load it, and move it. docs/saving.md describes the format.

A posterior becomes a record, a tree of plain values and tensors, and is rebuilt from one.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ... import storage
from ..base import Posterior
from .moving import move
from .reading import rebuild
from .writing import record_of

__all__ = ["load", "load_extra", "move", "save"]

KIND = "posterior"
VERSION = 1
"""Raise it when an earlier release would misread a file, and go on reading every earlier one."""


def save(posterior: Posterior, path: storage.PathLike, extra: Any) -> None:
    record = record_of(posterior)
    tensors: dict[str, Tensor] = {}
    storage.write(path, KIND, VERSION, tensors, {KIND: _pack(record, "", tensors), "extra": extra})
    for reason in dict.fromkeys(_surprises(record)):
        warnings.warn(f"save: the file holds training rows, because {reason}", stacklevel=3)


@torch.inference_mode(False)
def load(
    path: storage.PathLike, model: Any, *, guide: Any = None, data: Any = None, check: bool = True
) -> Posterior:
    """A posterior that `Posterior.save` wrote, on the model's device. The file runs no code.

    For an ensemble, each of `model`, `guide` and `data` is one for all members, or a list with one
    for each.

    Args:
        path: The file.
        model: The model that was fitted. A `BNN`'s trainable weights may hold any values.
        guide: Needed only for a guide of your own: one made in the same way, fitted or not.
        data: The `(x, y)` or `DataLoader` that was fitted, for the methods that read those rows.
        check: Whether to refuse a model, guide or data that give other numbers than at the fit.
            Names, shapes and types are checked regardless.
    """
    tensors, content, _ = storage.read(path, KIND, VERSION)
    return rebuild(_unpack(content[KIND], tensors), model, guide, data, check=check)


def load_extra(path: storage.PathLike) -> Any:
    """What `Posterior.save` was given as `extra`. It needs no model, and reads no tensor."""
    return storage.read_content(path, KIND, VERSION)["extra"]


def _pack(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """The tree with `{"$tensor": name}` for each tensor, which goes into `tensors`."""
    if isinstance(value, Tensor):
        while name in tensors:
            name += "'"
        tensors[name] = value
        return {"$tensor": name}
    if isinstance(value, dict):
        return {k: _pack(v, f"{name}/{k}".lstrip("/"), tensors) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_pack(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
    return value


def _unpack(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, dict):
        if value.keys() == {"$tensor"}:
            return tensors[value["$tensor"]]
        return {key: _unpack(item, tensors) for key, item in value.items()}
    return [_unpack(item, tensors) for item in value] if isinstance(value, list) else value


def _surprises(record: dict[str, Any]) -> Iterator[str]:
    for member in record.get("members", ()):
        yield from _surprises(member)
    if reason := (record.get("example") or {}).get("warning"):
        yield reason
