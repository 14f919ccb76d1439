"""Find the elementwise operators that may overwrite an operand, which saves fresh memory."""

import math

from .graph import Graph, Node, leaves

_PRODUCTS = {"addmm", "convolution", "linear", "matmul", "mm"}
_IN_PLACE = {
    *("add", "addcdiv", "addcmul", "clamp", "clamp_min", "div", "erfc", "exp", "gelu", "mul"),
    *("neg", "relu", "rsqrt", "sigmoid", "silu", "sqrt", "square", "sub", "tanh"),
}


def overwriting(graph: Graph) -> set[Node]:
    """The nodes whose first operand has their shape, and memory that nothing reads after them."""
    owners: dict[Node, set[Node]] = {node: set() for node in graph.inputs}
    last_read: dict[Node, float] = {}
    for node in graph:
        read = set().union(*(owners[operand] for operand in node.operands))
        last_read |= dict.fromkeys(read, node.order)
        # Any other operator may return a view of an operand.
        owners[node] = {node} if node.name in _IN_PLACE or node.name in _PRODUCTS else read
    for output in leaves(graph.outputs, Node):
        last_read |= dict.fromkeys(owners[output], math.inf)

    def may_overwrite(node: Node, first: Node) -> bool:
        others = (operand for operand in node.operands if operand is not first)
        return (
            last_read.get(first) == node.order
            and (first.shape, first.dtype) == (node.shape, node.dtype)
            and not any(first in owners[other] for other in others)
        )

    candidates = (n for n in graph if n.name in _IN_PLACE and isinstance(n.args[0], Node))
    return {node for node in candidates if may_overwrite(node, node.args[0])}
