"""Nodes, and the graphs between them."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntFlag
from functools import cached_property
from itertools import count
from typing import Any

import torch
from torch.distributions import Distribution, Transform


class TraceError(ValueError):
    """The model does something that a graph cannot hold, or that no rule covers."""


class Reads(IntFlag):
    """What a value depends on."""

    NOTHING = 0
    DATA = 1
    UNCERTAIN = 2
    RANDOM = 4


@dataclass(eq=False, repr=False)
class Node:
    """One call. An input has no `op`, and a constant has a `value` in its place."""

    op: Callable[..., Any] | None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    shape: torch.Size = field(default_factory=torch.Size)
    dtype: torch.dtype | None = None
    reads: Reads = Reads.NOTHING
    value: torch.Tensor | None = None
    order: int = field(default_factory=count().__next__)

    def __post_init__(self) -> None:
        self.operands: list[Node] = list(dict.fromkeys(leaves((self.args, self.kwargs), Node)))
        for operand in self.operands:
            self.reads |= operand.reads

    def __repr__(self) -> str:
        return f"Node({self.name}, {tuple(self.shape)})"

    @cached_property
    def name(self) -> str:
        return "input" if self.op is None else name_of(self.op)

    @property
    def is_uncertain(self) -> bool:
        return bool(self.reads & Reads.UNCERTAIN)

    @property
    def is_discrete(self) -> bool:
        dtype = self.dtype
        return dtype is not None and not (dtype.is_floating_point or dtype.is_complex)

    @property
    def reads_data(self) -> bool:
        return bool(self.reads & Reads.DATA)

    def arguments(self, read: Callable[["Node"], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return substitute(self.args, Node, read), substitute(self.kwargs, Node, read)

    def call(self, read: Callable[["Node"], Any]) -> Any:
        """The node's value, where `read` gives those of its operands."""
        if self.op is None:
            assert self.value is not None, "an input was given no value"
            return self.value
        args, kwargs = self.arguments(read)
        return self.op(*args, **kwargs)


def name_of(op: Callable[..., Any]) -> str:
    """An operator's name, without its overload."""
    return op.__name__.partition(".")[0]


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An ATen operator's arguments by name, defaults included."""
    declared = op._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return {each.name: given.get(each.name, each.default_value) for each in declared}


def substitute(structure: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """A copy in which each leaf of `kind` is changed. It looks inside distributions too."""
    if isinstance(structure, kind):
        return change(structure)
    if type(structure) in (list, tuple):
        return type(structure)(substitute(item, kind, change) for item in structure)
    if type(structure) is dict:
        return {key: substitute(item, kind, change) for key, item in structure.items()}
    if isinstance(structure, Distribution | Transform):
        structure = copy.copy(structure)
        vars(structure).update(substitute(vars(structure), kind, change))
    return structure


def leaves(structure: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    substitute(structure, kind, found.append)
    return found


def ancestors(
    outputs: Iterable[Node],
    known: Collection[Node] = (),
    operands: Callable[[Node], Iterable[Node]] = lambda node: node.operands,
) -> list[Node]:
    """The nodes to run, in order, to get `outputs` from `known`."""
    found: set[Node] = set()
    waiting = list(outputs)
    while waiting:
        node = waiting.pop()
        if node not in found and node not in known:
            found.add(node)
            waiting += operands(node)
    return sorted(found, key=lambda node: node.order)


class Graph:
    """The calls that lead from `inputs`, which may be any nodes, to a structure of `outputs`.

    `operands` may say that a node is computed from others than its own.
    """

    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Any,
        operands: Callable[[Node], Iterable[Node]] = lambda node: node.operands,
    ) -> None:
        self.inputs, self.outputs = list(inputs), outputs
        kept = set(leaves(outputs, Node))
        self.nodes = ancestors(kept, set(inputs), operands)
        last_user = {operand: node for node in self.nodes for operand in operands(node)}
        self._spent: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for operand, node in last_user.items():
            if operand not in kept:
                self._spent[node].append(operand)

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    def __call__(self, *values: Any) -> Any:
        return self.run(values, Node.call)

    def run(self, values: Sequence[Any], step: Callable[[Node, Callable[[Node], Any]], Any]) -> Any:
        """Run `step` in place of each node's own call. Values are freed after their last use."""
        known = dict(zip(self.inputs, values, strict=True))
        for node in self.nodes:
            known[node] = step(node, known.__getitem__)
            for operand in self._spent[node]:
                del known[operand]
        return substitute(self.outputs, Node, known.__getitem__)
