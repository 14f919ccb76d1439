"""The `pyro.param` values of one fit, kept apart from the user's store and tensors."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import pyro
import torch
from torch import Tensor, nn
from torch.distributions import transform_to
from torch.distributions.constraints import real

from ..runtime import PYRO_LOCK, isolated


@dataclass(frozen=True)
class Parameters:
    """The tensors that a program reads as parameters, and the values that they are to hold.

    A program may close over its tensors, and they may be the user's. So they are never stepped:
    `active` points them at `values` for the length of a run, and back.
    """

    tensors: dict[str, Tensor] = field(default_factory=dict)
    constraints: dict[str, Any] = field(default_factory=dict)
    values: dict[str, Tensor] = field(default_factory=dict)
    """Unconstrained, for each distinct tensor that is learned."""
    buffers: tuple[tuple[Tensor, Tensor], ...] = ()
    """Each buffer of a module that runs in training mode, with our stand-in for it."""
    untied: frozenset[str] = frozenset()
    """Those that came from a file, where no run has shown which module's tensors they are."""

    @property
    def learned(self) -> list[Tensor]:
        return [self.tensors[name] for name in self.values]

    def with_values(self, values: Mapping[str, Tensor]) -> "Parameters":
        return replace(self, values=dict(self.values) | dict(values))

    def with_spare_buffers(self) -> "Parameters":
        """For runs that must leave no mark on our running statistics."""
        return replace(self, buffers=tuple((own, value.clone()) for own, value in self.buffers))

    def require_none(self, method: str) -> None:
        if self.values:
            raise ValueError(
                f"the model has the pyro.param {next(iter(self.values))!r}, which {method} can "
                "neither sample nor learn; give it a prior, or make it a constant"
            )

    def constrained(self) -> dict[str, Tensor]:
        return {
            name: transform_to(self.constraints[name])(value).clone()
            for name, value in self.values.items()
        }

    def extended(self, run: Callable[[], Any], seed: int, *, trained: bool = False) -> "Parameters":
        """These and the parameters that `run` makes.

        Pyro's own store lends the values that a program gives no start for; with `trained`, all.
        """
        store = pyro.get_param_store()
        with PYRO_LOCK:
            borrow = _Borrow(store.get_state(), trained)
            with self.running(seed), borrow, _standing_in(self.buffers) as buffers:
                run()
                state = store.get_state()
                distinct = {id(t): name for name, t in reversed(state["params"].items())}
                values = {
                    name: tensor.detach().clone(memory_format=torch.contiguous_format)
                    for name, tensor in state["params"].items()
                    if tensor.requires_grad and distinct[id(tensor)] == name
                }
        return Parameters(
            state["params"], state["constraints"], values, tuple(buffers), self.untied
        )

    def with_store(self) -> "Parameters":
        """These, and whatever else is in Pyro's own store, at its present value."""
        with PYRO_LOCK:
            state = pyro.get_param_store().get_state()
        values = {
            name: tensor.detach().clone()
            for name, tensor in state["params"].items()
            if name not in self.tensors
        }
        return Parameters(
            state["params"] | self.tensors,
            state["constraints"] | self.constraints,
            values | self.values,
            self.buffers,
            self.untied,
        )

    @contextmanager
    def active(self) -> Iterator[None]:
        """Let `pyro.param` see these parameters and no others."""
        state = {"params": self.tensors, "constraints": self.constraints}
        with PYRO_LOCK, pyro.get_param_store().scope(state):
            pairs = [*zip(self.learned, self.values.values(), strict=True), *self.buffers]
            originals = [(tensor, tensor.data) for tensor, _ in pairs]
            try:
                _point(pairs)
                untied = {name: self.values[name] for name in self.untied}
                with _Tie(untied, originals) if untied else nullcontext():
                    yield
            finally:
                _point(reversed(originals))

    @contextmanager
    def running(self, seed: int) -> Iterator[None]:
        """`active`, and isolated from everything else."""
        with isolated(seed), self.active():
            yield


def _point(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    for tensor, value in pairs:
        tensor.data = value


@contextmanager
def _standing_in(known: Iterable[tuple[Tensor, Tensor]]) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Give a copy of its buffers to each module in training mode, just before it first runs."""
    pairs, originals, thread = list(known), [], threading.get_ident()

    def before(module: nn.Module, args: Any) -> None:
        if module.training and threading.get_ident() == thread:
            for buffer in module.buffers(recurse=False):
                if not any(buffer is tensor for tensor, _ in pairs):
                    originals.append((buffer, buffer.data))
                    pairs.append((buffer, buffer.detach().clone()))
                    _point(pairs[-1:])

    with nn.modules.module.register_module_forward_pre_hook(before):
        try:
            yield pairs
        finally:
            _point(originals)


class _Tie(pyro.poutine.messenger.Messenger):
    """A module reads its own tensor and not the store's, so that is pointed at the value too."""

    def __init__(self, values: dict[str, Tensor], originals: list[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.values, self.originals = values, originals

    def _pyro_param(self, msg: dict[str, Any]) -> None:
        name, start = _name_and_start(msg)
        if name in self.values and isinstance(start, nn.Parameter):
            self.originals.append((start, start.data))
            _point([(start, self.values.pop(name))])


def _name_and_start(msg: dict[str, Any]) -> tuple[Any, Any]:
    name, start = (*msg["args"], None)[:2]
    return name, msg["kwargs"].get("init_tensor", start)


class _Borrow(pyro.poutine.messenger.Messenger):
    def __init__(self, users: dict[str, Any], trained: bool) -> None:
        super().__init__()
        self.users, self.trained = users, trained

    def _pyro_param(self, msg: dict[str, Any]) -> None:
        name, start = _name_and_start(msg)
        store = pyro.get_param_store()
        wanted = start is None or (self.trained and not isinstance(start, nn.Parameter))
        if wanted and name not in store and name in self.users["params"]:
            tensor = self.users["params"][name].detach().clone().requires_grad_()
            constraint = self.users["constraints"][name]
            store.set_state({"params": {name: tensor}, "constraints": {name: constraint}})
        # The store would train a contiguous copy, while the module reads its own tensor.
        strided = isinstance(start, nn.Parameter) and not start.is_contiguous()
        if strided and name not in store and msg["kwargs"].get("constraint", real) is real:
            store.set_state({"params": {name: start}, "constraints": {name: real}})
