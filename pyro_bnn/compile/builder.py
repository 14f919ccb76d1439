"""A graph under construction, which knows the nodes that change between calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .graph import CompileError, Graph, Node, Recording, Ref, Spec, map_arguments
from .operators import OPERATORS, RANDOM


def _read_by(node: Node) -> list[Ref]:
    """The values that a node depends on. `zeros_like(x)` does not depend on `x`."""
    return [] if node.op in OPERATORS and OPERATORS[node.op].creates else list(node.refs())


class Builder:
    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._constants: list[Tensor] = []
        self._noise: dict[int, Tensor] = {}
        self._varying: set[int] = set()
        self._index_of: dict[str, int] = {}

    def varies(self, ref: Ref) -> bool:
        """Whether the value depends on an input or on a random draw."""
        return ref.node in self._varying

    def _append(self, node: Node) -> int:
        """Work that is done twice is one node. XLA would merge it too, but not its gradients."""
        index = len(self._nodes)
        if node.op not in RANDOM and self._index_of.setdefault(repr(node), index) != index:
            return self._index_of[repr(node)]
        self._nodes.append(node)
        if node.op == "input" or node.op in RANDOM or any(map(self.varies, _read_by(node))):
            self._varying.add(index)
        return index

    def add(self, op: str, result: Spec, *args: Any) -> Ref:
        """A node with one result that stands for no call of torch's."""
        return Ref(self._append(Node(op, args, {}, (result,))))

    def add_call(self, node: Node, results: Sequence[Tensor | None]) -> list[Ref]:
        specs = tuple(None if result is None else Spec.of(result) for result in results)
        index = self._append(self._simplified(node)._replace(results=specs))
        if node.op in RANDOM:
            drawn = results[RANDOM[node.op].noise_part]
            assert drawn is not None
            self._noise[index] = drawn.detach().clone()
        return [Ref(index, part) for part in range(len(results))]

    def _simplified(self, node: Node) -> Node:
        """Take the log or the square of `exp(x)` from `x`, as for a scale learned by its log.

        XLA would do so only after JAX has differentiated the long form.
        """
        if node.op == "log" or (node.op == "pow" and node.args[1] == 2):
            source = self._nodes[node.args[0].node] if isinstance(node.args[0], Ref) else node
            if source.op == "exp":
                op = "alias" if node.op == "log" else "exp_squared"
                return node._replace(op=op, args=source.args)
        return node

    def add_constant(self, tensor: Tensor) -> Ref:
        if tensor.layout != torch.strided:
            raise CompileError("sparse tensors have no translation to JAX")
        # A round number is written into the program, where XLA folds it. Any other constant may
        # come from the data, so it is an argument, and one compilation serves all of its values.
        if tensor.numel() <= 1 and not (tensor.detach().double() * 4).frac().any():
            return self.add("literal", Spec.of(tensor), tuple(tensor.reshape(-1).tolist()))
        self._constants.append(tensor)
        return self.add("constant", Spec.of(tensor), len(self._constants) - 1)

    def finish(self, refs: Sequence[Ref], outputs: list[Tensor]) -> Recording:
        live = {ref.node for ref in refs}
        for index in reversed(range(len(self._nodes))):
            if index in live:
                live.update(ref.node for ref in _read_by(self._nodes[index]))
        # Numbering only the live nodes makes the graph independent of work that was thrown away.
        number = {old: new for new, old in enumerate(sorted(live))}
        constants: list[Tensor] = []
        nodes = {}

        def renumber(ref: Ref) -> Ref | None:
            return Ref(number[ref.node], ref.part) if ref.node in number else None

        for old, new in number.items():
            node = self._nodes[old]
            args, kwargs = map_arguments(renumber, Ref, node.args, node.kwargs)
            if node.op == "constant":
                constants.append(self._constants[args[0]])
                args = (len(constants) - 1,)
            nodes[new] = node._replace(args=args, kwargs=kwargs)
        graph = Graph(nodes, tuple(Ref(number[ref.node], ref.part) for ref in refs))
        noise = {number[old]: drawn for old, drawn in self._noise.items() if old in live}
        return Recording(graph, constants, outputs, noise)
