"""What a fit learned: a guide's own state, and the other `pyro.param`s and buffers."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import pyro
import torch
from torch import Tensor, nn
from torch.distributions import constraints, transform_to

from ...model.data import bind
from ...model.dataset import Dataset
from ...model.parameters import Parameters
from ...objectives.elbo import run_guide
from ...runtime import PYRO_LOCK
from .probes import Mismatch

Learned = dict[str, Any]


def learned_by(parameters: Parameters, guide: Any, run: Callable[[], Any]) -> Learned:
    """`run` runs the model and the guide. A buffer has no name, so it goes by its place in that."""
    own = _owned(guide)
    with parameters.active():
        state = {name: tensor.data for name, tensor in _state(guide).items()}
    params = {}
    for name, free in parameters.values.items():
        if id(parameters.tensors[name]) not in own:
            value = transform_to(parameters.constraints[name])(free)
            params[name] = {"value": value} | ({} if value is free else {"unconstrained": free})
    kept = {id(tensor): value for tensor, value in parameters.buffers if id(tensor) not in own}
    met = _buffers_met(parameters, run, own) if kept else []
    buffers = {str(place): kept[id(each)] for place, each in enumerate(met) if id(each) in kept}
    return {"guide": state, "params": params, "buffers": buffers}


def run_both(model: Callable[..., Any], guide: Any, rows: Dataset | None) -> None:
    """One run of each, as far as the rows allow."""
    if rows is not None:
        rows.description.sample.call(model)
    if guide is not None:
        run_guide(guide, bind(guide, None, None) if rows is None else rows.description.sample)


@contextmanager
def lending(learned: Learned) -> Iterator[None]:
    """Put the saved values in place of Pyro's store, for a `pyro.param` that has no start."""
    values = {n: each["value"].clone().requires_grad_() for n, each in learned["params"].items()}
    state = {"params": values, "constraints": dict.fromkeys(values, constraints.real)}
    with PYRO_LOCK, pyro.get_param_store().scope(state):
        yield


def restore(
    learned: Learned, parameters: Parameters, guide: Any, run: Callable[[], Any], *, exact: bool
) -> Parameters:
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
    if learned["buffers"]:
        met = {str(place): each for place, each in enumerate(_buffers_met(parameters, run, own))}
        _require_same_names("buffer", learned["buffers"], met.keys() & learned["buffers"].keys())
        _require_alike("buffer", learned["buffers"], met)
        pairs = [*parameters.buffers, *((met[n], v.clone()) for n, v in learned["buffers"].items())]
        parameters = replace(parameters, buffers=tuple({id(p[0]): p for p in pairs}.values()))
    with parameters.active(), torch.no_grad():
        state = _state(guide)
        _require_same_names("guide's tensor", learned["guide"], state)
        _require_alike("guide's tensor", learned["guide"], state)
        for name, value in learned["guide"].items():
            state[name].copy_(value)
    untied = frozenset(saved.keys() - parameters.tensors.keys())
    return replace(parameters.with_store(), untied=untied)


def _free(saved: Mapping[str, Tensor], constraint: Any) -> Tensor:
    """The unconstrained value itself, while the constraint is as it was."""
    transform, value, free = transform_to(constraint), saved["value"], saved.get("unconstrained")
    if free is not None and transform.forward_shape(free.shape) == value.shape:
        same = torch.allclose(transform(free), value, rtol=1e-4, atol=0)
        return (free if same else transform.inv(value)).clone()
    return transform.inv(value).clone()


def _state(guide: Any) -> dict[str, Tensor]:
    state = guide.state_dict(keep_vars=True) if isinstance(guide, nn.Module) else {}
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def _owned(guide: Any) -> set[int]:
    if not isinstance(guide, nn.Module):
        return set()
    return set(map(id, chain(guide.parameters(), guide.buffers())))


def _buffers_met(parameters: Parameters, run: Callable[[], Any], skipped: set[int]) -> list[Tensor]:
    """Those of each module that runs, in training mode or not."""
    met: dict[int, Tensor] = {}
    thread = threading.get_ident()

    def note(module: nn.Module, args: Any) -> None:
        if threading.get_ident() == thread:
            met.update({id(buffer): buffer for buffer in module.buffers(recurse=False)})

    with nn.modules.module.register_module_forward_pre_hook(note), torch.no_grad():
        parameters.with_spare_buffers().extended(run, 0)
    return [buffer for key, buffer in met.items() if key not in skipped]


def _require_same_names(label: str, saved: Collection[str], found: Collection[str]) -> None:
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
