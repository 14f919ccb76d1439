"""Find the elementwise operators that may overwrite an operand, which saves fresh memory."""

import math

from .graph import Graph, Node, leaves

_FRESH = {"addmm", "convolution", "gather", "linear", "matmul", "max", "mm", "softmax"}
_IN_PLACE = {
    *("add", "addcdiv", "addcmul", "clamp", "clamp_min", "div", "erfc", "exp", "gelu", "mul"),
    "minimum",
    *("neg", "relu", "rsqrt", "sigmoid", "silu", "sqrt", "square", "sub", "tanh"),
}


def overwriting(graph: Graph) -> dict[Node, int]:
    """For each such node, the position of an operand of its shape that nothing reads later."""
    owners: dict[Node, set[Node]] = {node: set() for node in graph.inputs}
    last_read: dict[Node, float] = {}
    for node in graph:
        read = set().union(*(owners[operand] for operand in node.operands))
        last_read |= dict.fromkeys(read, node.order)
        # Any other operator may return a view of an operand.
        owners[node] = {node} if node.name in _IN_PLACE or node.name in _FRESH else read
    for output in leaves(graph.outputs, Node):
        last_read |= dict.fromkeys(owners[output], math.inf)

    def may_overwrite(node: Node, first: Node) -> bool:
        others = (operand for operand in node.operands if operand is not first)
        return (
            last_read.get(first) == node.order
            and (first.shape, first.dtype) == (node.shape, node.dtype)
            and not any(first in owners[other] for other in others)
        )

    found = {}
    for node in graph:
        positions = (0, 1) if node.name in ("add", "minimum", "mul", "sub") else (0,)
        for position in reversed(positions) if node.name in _IN_PLACE else ():
            if isinstance(node.args[position], Node) and may_overwrite(node, node.args[position]):
                found[node] = position
    return found
