"""Find the subgraphs that are functions of one uncertain tensor.

Operator by operator, `x * sigmoid(x)` would be a product of independent values, and so would a
hand-written norm. Each is one step here.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..tracing.graph import Node, ancestors
from .rules.elementwise import is_affine, is_elementwise
from .rules.reductions import REDUCTIONS, axes_of


class Region(NamedTuple):
    source: Node
    nodes: list[Node]
    """The uncertain nodes after the source, in order."""

    @property
    def is_elementwise(self) -> bool:
        return all(map(is_elementwise, self.nodes))

    @property
    def is_affine(self) -> bool:
        return self.is_elementwise and all(map(is_affine, self.nodes))

    @property
    def operands(self) -> list[Node]:
        inside = set(self.nodes)
        return list({o: None for node in self.nodes for o in node.operands if o not in inside})


class Regions:
    def __init__(self, nodes: list[Node], inputs: Collection[Node]) -> None:
        self._sources: dict[Node, Node] = {}
        """The nearest node that all of a node's uncertainty has passed through."""
        for node in nodes:
            uncertain = [operand for operand in node.operands if operand.is_uncertain]
            passes = node.name in (*REDUCTIONS, "expand", "reshape") or is_elementwise(node)
            if node in inputs or not (uncertain and passes):
                continue
            others = [set(self._chain(operand)) for operand in uncertain[1:]]
            common = (n for n in self._chain(uncertain[0]) if all(n in chain for chain in others))
            source = next(common, None)
            if source and (not others or _is_one_step(_between(source, node))):
                self._sources[node] = source

    def ending_at(self, node: Node) -> Region | None:
        """The activation or norm that `node` ends, if any."""
        if node not in self._sources or not is_elementwise(node):
            return None
        best = last = _between(self._sources[node], node)
        if last.is_affine:
            return last if len(last.nodes) > 1 else None
        while last.source in self._sources and is_elementwise(last.source):
            last = _between(self._sources[last.source], last.source)
            wider = _between(last.source, node)
            if (best.is_elementwise and not last.is_elementwise) or not _is_one_step(wider):
                break
            # An affine start is exact on its own, and so is an activation before a norm.
            if not (last.is_affine if best.is_elementwise else last.is_elementwise):
                best = wider
        return best

    def _chain(self, node: Node | None) -> Iterator[Node]:
        while node is not None:
            yield node
            node = self._sources.get(node)


def _between(source: Node, node: Node) -> Region:
    def uncertain(each: Node) -> list[Node]:
        return [operand for operand in each.operands if operand.is_uncertain]

    return Region(source, ancestors([node], {source}, uncertain))


def _is_one_step(region: Region) -> bool:
    """Whether it is elementwise, but for statistics of the source over one set of axes."""
    shape = region.source.shape
    direct = {region.source}
    axes = set()
    for node in region.nodes:
        if is_elementwise(node):
            if direct.intersection(node.operands):
                direct.add(node)
        elif node.name in REDUCTIONS and node.args[0].shape == shape:
            axes.add(axes_of(node))
        elif node.name in REDUCTIONS or node.args[0] in direct:
            return False
    return not axes or (len(axes) == 1 and region.nodes[-1].shape == shape)
