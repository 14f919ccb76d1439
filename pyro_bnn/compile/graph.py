"""The flat, functional record of one run of a torch function."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor


class CompileError(RuntimeError):
    """The function cannot run in XLA, or would compute something else there."""


@dataclass(frozen=True)
class Ref:
    """Output `part` of node `node`."""

    node: int
    part: int = 0


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Spec":
        return cls(tuple(tensor.shape), tensor.dtype)


class Node(NamedTuple):
    """One operator of the table, or a source: "input", "constant" or "literal"."""

    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Spec | None, ...]

    def refs(self) -> Iterator[Ref]:
        for arg in (*self.args, *self.kwargs.values()):
            items = arg if isinstance(arg, list | tuple) else (arg,)
            yield from (item for item in items if isinstance(item, Ref))


def map_arguments(function: Callable[[Any], Any], kind: type, args: Any, kwargs: Any) -> Any:
    """Apply `function` to each `kind` in an operator's arguments, which nest one level deep."""

    def convert(arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return tuple(convert(item) for item in arg)
        return function(arg) if isinstance(arg, kind) else arg

    return convert(args), {name: convert(arg) for name, arg in kwargs.items()}


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in the order they ran. It holds no tensors, and equal graphs share a compilation."""

    nodes: dict[int, Node]
    outputs: tuple[Ref, ...]

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr((self.nodes, self.outputs)).encode()).hexdigest()

    @cached_property
    def operators(self) -> frozenset[str]:
        return frozenset(node.op for node in self.nodes.values())

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.fingerprint == other.fingerprint


@dataclass(frozen=True)
class Recording:
    """A graph with the tensors of the run that made it."""

    graph: Graph
    constants: list[Tensor]
    outputs: list[Tensor]
    noise: dict[int, Tensor] = field(repr=False)
    """What each random node drew."""
