"""One run of a Pyro model at the weights' mean, as a graph; and a cache of what is made of it."""

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ...distributions.tools import same_but_for_ones
from ...model.data import Data
from ...model.parameters import Parameters
from ...model.sites import Message, Sites
from ..single_pass.rules import to_known_operators
from ..single_pass.rules.layers import FUSED
from ..tracing.graph import Graph, Node, Reads, TraceError, ancestors, leaves, substitute
from ..tracing.record import Recorder
from .weights import GaussianWeights

T = TypeVar("T")
_KEPT = 8
_FIELDS = ("name", "fn", "value", "mask", "scale", "is_observed", "infer", "cond_indep_stack")


@dataclass(frozen=True)
class Trace:
    model: Callable[..., Any]
    """Held, so that no other model takes its `id` while this is in a cache."""
    data: list[Node]
    weights: dict[str, Node]
    result: Any
    """What was read from the sites, with nodes for tensors."""
    guards: dict[Node, Tensor]

    def graph(self, outputs: Any) -> Graph:
        """From the data's tensors, and then the weights."""
        return Graph([*self.data, *self.weights.values()], outputs)

    def holds_for(self, data: Data) -> bool:
        """Whether Python would take the same path through the model."""
        if not self.guards:
            return True
        try:
            found = Graph(self.data, list(self.guards))(*data.tensors.values())
        except (IndexError, RuntimeError):  # An earlier guard failed, and shapes rest on it.
            return False
        return all(map(torch.equal, found, self.guards.values()))


@dataclass(frozen=True)
class Tracer:
    model: Callable[..., Any]
    parameters: Parameters
    weights: GaussianWeights

    def __call__(
        self,
        data: Data,
        read: Callable[[dict[str, Message]], Any],
        *,
        noisy: Collection[str] = (),
        draws: bool = False,
        any_data: bool = False,
        unfused: bool = False,
    ) -> Trace:
        """Record the model, and `read` on its sites.

        `noisy` names uncertain inputs, and `draws` allows random numbers. With `any_data`, a
        network that branches on its inputs is asked not to, as `torch.export` asks. With
        `unfused`, attention and recurrent layers are broken up even where they are certain.
        """
        record = partial(self._record, data, read, noisy, draws, FUSED if unfused else ())
        trace = record()
        if any_data and trace.guards:
            with _as_if_exporting():
                return record()
        return trace

    def _record(
        self, data: Data, read: Any, noisy: Collection[str], draws: bool, always: Collection[str]
    ) -> Trace:
        recorder = Recorder(to_known_operators, always)
        with torch.inference_mode(False):
            tensors = {name: _own(tensor) for name, tensor in data.tensors.items()}
            loc = {name: _own(tensor) for name, tensor in self.weights.loc.items()}
        inputs = [
            recorder.input(tensor, Reads.DATA | Reads.UNCERTAIN if name in noisy else Reads.DATA)
            for name, tensor in tensors.items()
        ]
        weights = {name: recorder.input(tensor, Reads.UNCERTAIN) for name, tensor in loc.items()}

        def choose(msg: Message) -> Tensor | None:
            name, shape = msg["name"], msg["fn"].shape()
            if name not in loc:
                # From a copy, since what a distribution caches in a draw would be frozen.
                return recorder.random(lambda: substitute(msg["fn"], Tensor, lambda t: t).sample())
            value = self.weights.transform(name)(loc[name])
            if not same_but_for_ones(value.shape, shape):
                raise ValueError(
                    f"the site {name!r} has shape {tuple(shape)} here, but the posterior's has "
                    f"shape {tuple(value.shape)}"
                )
            return value.reshape(shape)

        data = data.with_tensors(list(tensors.values()))
        with self.parameters.running(0), recorder.recording():
            with Sites(choose) as sites:
                data.call(self.model)
            others = {name: msg for name, msg in sites.messages.items() if name not in loc}
            drawn = {name: msg["value"] for name, msg in others.items() if not msg["is_observed"]}
            result = read({name: _without_draw(msg) for name, msg in others.items()})
        with self.parameters.active():
            result, drawn = recorder.nodes((result, drawn))
        if not draws:
            _require_no_noise(result, drawn)
        return Trace(self.model, inputs, weights, result, recorder.guards)


def _own(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _without_draw(msg: Message) -> Message:
    """The fields that are read. Of a value that was drawn, only the shape is."""
    kept: Message = {name: msg[name] for name in _FIELDS} | {"infer": {}}
    return kept if msg["is_observed"] else kept | {"value": torch.zeros_like(msg["value"])}


def _require_no_noise(result: Any, drawn: dict[str, Node]) -> None:
    noisy = [node for node in ancestors(leaves(result, Node)) if node.reads & Reads.RANDOM]
    for name, node in drawn.items():
        if node in noisy:
            raise TraceError(
                f"the prediction depends on the site {name!r}, of which the posterior has no mean "
                "and variance; use method='sampling'"
            )
    if noisy:
        raise TraceError(
            f"the model draws random numbers in the operator {noisy[0].name!r}; put it in eval "
            "mode, or use method='sampling'"
        )


@contextmanager
def _as_if_exporting() -> Iterator[None]:
    from torch._export import utils

    with getattr(utils, "_compiling_state_context", nullcontext)():
        yield


def signature(data: Data) -> Hashable:
    """All that a trace rests on, but for its guards."""

    def of(leaf: Any) -> Hashable:
        if isinstance(leaf, Tensor):
            return leaf.shape, leaf.dtype, leaf.device
        plain = leaf is None or isinstance(leaf, bool | int | float | str)
        return repr(leaf) if plain else object()  # Anything else may have changed.

    paths = pytree.tree_flatten_with_path(data.arguments)[0]
    return data.targets, *((pytree.keystr(path), of(leaf)) for path, leaf in paths)


class Recent(dict[Any, T]):
    """A dict that forgets all but its last few entries."""

    def __setitem__(self, key: Any, value: T) -> None:
        super().__setitem__(key, value)
        for old in list(self)[:-_KEPT]:
            self.pop(old, None)


class Traced(Generic[T]):
    """Things made from a trace, each kept for the data that the trace holds for."""

    def __init__(self) -> None:
        self._made: Recent[tuple[Trace, T]] = Recent()

    def get(
        self, key: Hashable, data: Data, make: Callable[[], tuple[Trace, T]]
    ) -> tuple[Trace, T]:
        key = key, signature(data)
        for (known, _), (trace, made) in list(self._made.items()):
            if known == key and trace.holds_for(data):
                return trace, made
        found = self._made[key, object()] = make()
        return found
