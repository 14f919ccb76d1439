"""Find a model's device, and copy a model or its data to another."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import nn

from .bnn import BNN, copy_to
from .data import Data, first_value
from .parameters import Parameters
from .snapshot import snapshot, without_handlers


def device_of(model: Callable[..., Any], data: Data | None) -> torch.device:
    """That of its tensors; for a function, that of the first number that it draws on `data`."""
    inner = without_handlers(model)
    if isinstance(inner, BNN):
        return inner.device
    owner = getattr(inner, "__self__", inner)
    own = chain(owner.parameters(), owner.buffers()) if isinstance(owner, nn.Module) else iter(())
    found: list[Any] = list(islice(own, 1))
    if not found and data is not None:
        with suppress(Exception):  # The caller's own run of the model will say why.
            Parameters().extended(lambda: found.append(first_value(model, data)), 0)
    first = found[0] if found else None
    return torch.get_default_device() if first is None else first.device


def data_on(data: Data, device: torch.device) -> Data:
    return data.with_tensors([tensor.to(device) for tensor in data.tensors.values()])


def model_on(model: Any, device: torch.device) -> Callable[..., Any]:
    """A copy of a `BNN` or a module, inside the same handlers. A function stays as it is."""
    if isinstance(model, partial) and len(model.args) == 2 and isinstance(model.args[0], Messenger):
        return model.args[0](model_on(model.args[1], device))
    if isinstance(model, BNN):
        return copy_to(model, device)
    (model,) = snapshot(model)
    owner = getattr(model, "__self__", model)
    if isinstance(owner, nn.Module):
        owner.to(device)
    return model
