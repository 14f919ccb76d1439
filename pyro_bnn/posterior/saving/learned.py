"""What a fit learned: a guide's own state, and the other `pyro.param`s and buffers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import pyro
import torch
from torch import Tensor, nn
from torch.distributions import constraints, transform_to

from ...model.parameters import Parameters
from ...runtime import PYRO_LOCK
from .probes import Mismatch

Learned = dict[str, Any]


def learned_by(parameters: Parameters, guide: Any) -> Learned:
    own = _owned(guide)
    with parameters.active():
        state = {name: tensor.data for name, tensor in _state(guide).items()}
    params = {}
    for name, free in parameters.values.items():
        if id(parameters.tensors[name]) not in own:
            value = transform_to(parameters.constraints[name])(free)
            params[name] = {"value": value} | ({} if value is free else {"unconstrained": free})
    buffers = [value for tensor, value in parameters.buffers if id(tensor) not in own]
    return {"guide": state, "params": params, "buffers": buffers}


@contextmanager
def lending(learned: Learned) -> Iterator[None]:
    """Put the saved values in place of Pyro's store, for a `pyro.param` that has no start."""
    values = {n: each["value"].clone().requires_grad_() for n, each in learned["params"].items()}
    state = {"params": values, "constraints": dict.fromkeys(values, constraints.real)}
    with PYRO_LOCK, pyro.get_param_store().scope(state):
        yield


def restore(learned: Learned, parameters: Parameters, guide: Any, *, exact: bool) -> Parameters:
    """Give the tensors that runs have shown their saved values. Call it inside `lending`.

    Unless `exact`, the model has not run on both sides, so either may know parameters that the
    other does not.
    """
    own, saved = _owned(guide), learned["params"]
    found = {n: v for n, v in parameters.values.items() if id(parameters.tensors[n]) not in own}
    shared = [name for name in saved if name in found]
    values = {name: _free(saved[name], parameters.constraints[name]) for name in shared}
    _require_alike("pyro.param", values, {name: found[name] for name in shared})
    if exact:
        _require_same_names("pyro.param", saved, found)
    parameters = parameters.with_values({n: v.to(found[n].device) for n, v in values.items()})
    buffers = [value for tensor, value in parameters.buffers if id(tensor) not in own]
    if (exact or learned["buffers"]) and _shapes(buffers) != _shapes(learned["buffers"]):
        raise Mismatch(
            f"the modules in training mode have buffers of the shapes {_shapes(buffers)}, but the "
            f"saved ones had {_shapes(learned['buffers'])}"
        )
    with parameters.active(), torch.no_grad():
        state = _state(guide)
        _require_same_names("guide's tensor", learned["guide"], state)
        _require_alike("guide's tensor", learned["guide"], state)
        pairs = [(state[name], value) for name, value in learned["guide"].items()]
        for tensor, value in [*pairs, *zip(buffers, learned["buffers"], strict=False)]:
            tensor.copy_(value)
    untied = frozenset(saved.keys() - parameters.tensors.keys())
    return replace(parameters.with_store(), untied=untied)


def _free(saved: Mapping[str, Tensor], constraint: Any) -> Tensor:
    """The unconstrained value itself, while the constraint is as it was."""
    transform, value, free = transform_to(constraint), saved["value"], saved.get("unconstrained")
    if free is not None and torch.allclose(transform(free), value, rtol=1e-4, atol=0):
        return free.clone()
    return transform.inv(value).clone()


def _state(guide: Any) -> dict[str, Tensor]:
    state = guide.state_dict(keep_vars=True) if isinstance(guide, nn.Module) else {}
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def _owned(guide: Any) -> set[int]:
    if not isinstance(guide, nn.Module):
        return set()
    return set(map(id, chain(guide.parameters(), guide.buffers())))


def _shapes(tensors: list[Tensor]) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors]


def _require_same_names(label: str, saved: Mapping[str, Any], found: Mapping[str, Any]) -> None:
    for name in [*saved, *found]:
        if name not in found:
            raise Mismatch(f"the {label} {name!r} was saved, but there is none of that name here")
        if name not in saved:
            raise Mismatch(f"the file has no value for the {label} {name!r}")


def _require_alike(label: str, saved: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> None:
    for name, value in saved.items():
        then, now = ((tuple(each.shape), each.dtype) for each in (value, found[name]))
        if then != now:
            raise Mismatch(
                f"the {label} {name!r} has shape {now[0]} and type {now[1]}, but it was saved with "
                f"shape {then[0]} and type {then[1]}"
            )
