"""Run a graph on means and variances."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from ..tracing.graph import Graph, Node, TraceError, ancestors, leaves
from .context import Context
from .moments import Moments, Value, mean_of
from .regions import Regions
from .rules import RULES
from .rules.activations import matched
from .rules.elementwise import independent, is_elementwise
from .rules.layers import LAYERS
from .rules.moves import MOVES
from .rules.norms import linearised


def propagate(graph: Graph, values: Sequence[Value], context: Context) -> Any:
    """The graph's outputs: `Moments` where an uncertain input reaches them, else tensors."""
    region_of = cache(Regions(graph.nodes, set(graph.inputs)).ending_at)

    def operands(node: Node) -> list[Node]:
        return (region_of(node) or node).operands

    def step(node: Node, read: Callable[[Node], Any]) -> Any:
        region = region_of(node)
        uncertain = [value for value in map(read, operands(node)) if isinstance(value, Moments)]
        if not uncertain or node.is_discrete:
            # A comparison or an index has no derivative, so linearised it has no variance.
            if region is None:
                return node.call(lambda operand: mean_of(read(operand)))
            return Graph(region.operands, node)(*map(mean_of, map(read, region.operands)))
        if node.name in ("clone", "detach") and region is None:
            return uncertain[0]
        for value in uncertain:
            if value.place is not None and node.name not in (*LAYERS, *MOVES):
                raise value.place[0].refuse()
        if region and region.is_elementwise and not (context.first_order or region.is_affine):
            return matched(*region, read)
        if region:
            return linearised(*region, read)
        if is_elementwise(node):
            return independent(context, node, read)
        if node.name not in RULES:
            raise TraceError(
                f"a single pass has no rule to carry variance through the operator {node.name!r}; "
                "use method='linearised' or 'sampling'"
            )
        args, kwargs = node.arguments(read)
        return RULES[node.name](context, node, *args, **kwargs)

    context.last_layers = last_layers(graph)
    return Graph(graph.inputs, graph.outputs, operands).run(values, step)


def last_layers(graph: Graph) -> set[Node]:
    """The uncertain layers that no other layer follows."""
    layers = {node for node in graph if node.name in LAYERS and node.is_uncertain}
    inner = ancestors(leaves([layer.operands for layer in layers], Node), set(graph.inputs))
    return layers.difference(inner)
