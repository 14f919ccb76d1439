"""A graph as a `torch.fx.GraphModule`, which needs nothing but torch."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx

from .graph import Graph, Node, TraceError, leaves, substitute
from .reuse import overwriting

# In a graph without writes or gradients, these change nothing.
_IDENTITIES = {"alias", "clone", "detach", "lift_fresh"}
_ARITHMETIC = {"add", "div", "mul", "sub"}
# Their Python bindings take half as long to call as `torch.ops`, which counts for one row.
_BOUND = _ARITHMETIC | {
    *("addcdiv", "addcmul", "addmm", "clamp", "clamp_min", "diag_embed", "diagonal", "erfc"),
    *("exp", "gather", "max", "minimum", "sigmoid", "square", "sum"),
    *("log_softmax", "matmul", "mm", "neg", "relu", "reshape", "rsqrt", "softmax", "sqrt", "tanh"),
}
_COPIED_ELEMENTS = 2**20


@dataclass(frozen=True)
class Size:
    """The whole number `slope * rows + offset`."""

    slope: int
    offset: int


def to_module(
    graph: Graph, names: Sequence[str], *, rows: tuple[int, int] | None = None, reuse: bool = False
) -> fx.GraphModule:
    """Whatever does not depend on the inputs is computed here, once, and kept as a buffer.

    `rows` is the input and the axis whose length each `Size` follows. With `reuse`, operators
    overwrite what is no longer needed, so the module has no gradients.
    """
    root, code = torch.nn.Module(), fx.Graph()
    inputs = [code.placeholder(name) for name in names]
    overwrites = overwriting(graph) if reuse else {}
    made: dict[Any, fx.Node] = {}

    def operand(value: Any) -> Any:
        key = value if isinstance(value, Size) else id(value)
        if key not in made and isinstance(value, Size):
            assert rows is not None
            count = code.call_method("size", (inputs[rows[0]], rows[1]))
            scaled = code.call_function(operator.mul, (count, value.slope))
            made[key] = code.call_function(operator.add, (scaled, value.offset))
        elif key not in made:
            root.register_buffer(f"constant_{len(made)}", value)
            made[key] = code.get_attr(f"constant_{len(made)}")
        return made[key]

    def as_one_value(argument: Any) -> Any:
        """Unpickling traces the code again, and must find a traced value among the arguments."""
        if not (isinstance(argument, list) and leaves(argument, Size)):
            return argument
        shape = code.call_method("size", (inputs[0],))
        empty = code.call_function(operator.getitem, (shape, slice(0)))
        return code.call_function(operator.add, (empty, tuple(substitute(argument, Size, operand))))

    def step(node: Node, read: Any) -> Any:
        if node.name in _IDENTITIES:
            return read(node.args[0])
        args, kwargs = node.arguments(read)
        if not leaves((args, kwargs), fx.Node | Size):
            return node.call(read)
        if node.name in _ARITHMETIC and type(args[1]) is float and node.dtype == node.args[0].dtype:
            wide = torch.promote_types(node.args[0].dtype, torch.float32)
            if wide == node.dtype or node.shape:  # torch would make this tensor on every call.
                args = (args[0], torch.tensor(args[1], dtype=wide), *args[2:])
        if reuse and node.name in ("addmm", "mm") and node.shape[0] == 1:
            args = _for_one_row(*args)
        target: Any = getattr(torch, node.name) if node.name in _BOUND else node.op
        if node.name == "linear":
            target = torch.nn.functional.linear
        if not leaves((args, kwargs), fx.Node):
            args = tuple(map(as_one_value, args))
        overwrite = node in overwrites and isinstance(args[overwrites[node]], fx.Node)
        args, kwargs = substitute((args, kwargs), Tensor | Size, operand)
        if overwrite and (overwrites[node] or node.name == "minimum"):
            kwargs |= {"out": args[overwrites[node]]}
        elif overwrite and hasattr(Tensor, node.name):
            return code.call_method(node.name + "_", args, kwargs)
        elif overwrite:
            target = getattr(torch.ops.aten, node.name + "_")
        return code.call_function(target, args, kwargs)

    with torch.no_grad():
        code.output(substitute(graph.run(inputs, step), Tensor, operand))
    return fx.GraphModule(root, code, "SinglePass")


def _for_one_row(*args: Any) -> tuple[Any, ...]:
    """A product with one row is bound by memory, which is read faster along the outputs."""
    *offset, row, matrix = args
    offset = [
        each.expand(1, -1) if isinstance(each, Tensor) and each.dim() == 1 else each
        for each in offset
    ]
    small = isinstance(matrix, Tensor) and matrix.numel() <= _COPIED_ELEMENTS
    return *offset, row, matrix.contiguous() if small else matrix


def to_function(graph: Graph) -> Callable[..., Any]:
    """The quickest way to run a graph on tensors of the shapes that it was recorded with."""
    module = to_module(graph, [f"x{at}" for at in range(len(graph.inputs))], reuse=True)
    return partial(type(module).forward, SimpleNamespace(**module._buffers))


def for_any_rows(graphs: Sequence[Graph], counts: Sequence[int]) -> Graph:
    """One graph from recordings at three `counts` of rows, with a `Size` wherever they differ."""
    problem = TraceError("the model's operators change with the number of rows")
    if len({len(graph.nodes) for graph in graphs}) > 1:
        raise problem
    merged = {nodes: nodes[0] for nodes in zip(*(graph.inputs for graph in graphs), strict=True)}

    def merge(items: tuple[Any, ...]) -> Any:
        first = items[0]
        if isinstance(first, Node):
            if items not in merged:
                raise problem
            return merged[items]
        if isinstance(first, dict) and all(item.keys() == first.keys() for item in items):
            return {key: merge(tuple(item[key] for item in items)) for key in first}
        if type(first) in (list, tuple) and all(len(item) == len(first) for item in items):
            return type(first)(map(merge, zip(*items, strict=True)))
        if all(repr(item) == repr(first) for item in items):
            return first
        if type(first) is int:
            slope = (items[1] - first) // (counts[1] - counts[0])
            size = Size(slope, first - slope * counts[0])
            if list(items) == [slope * count + size.offset for count in counts]:
                return size
        raise problem

    for nodes in zip(*graphs, strict=True):
        first = nodes[0]
        if any(node.op != first.op or not _same(node.value, first.value) for node in nodes[1:]):
            raise problem
        args, kwargs = merge(tuple([node.args, node.kwargs] for node in nodes))
        merged[nodes] = Node(first.op, args, kwargs, first.shape, first.dtype, value=first.value)
    return Graph(graphs[0].inputs, merge(tuple(graph.outputs for graph in graphs)))


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return a.shape == b.shape and (a.is_set_to(b) or torch.allclose(a, b, 0, 0, equal_nan=True))
