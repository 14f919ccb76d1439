"""Record the ATen operators that a torch function runs.

`make_fx` does a similar job, but its first call imports TorchDynamo, which takes longer than a
whole small fit, and it cannot tell a value that may change from one that is fixed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .graph import INLINE_SIZE, CompileError, Graph, Node, Recording, Ref, Spec, map_arguments
from .operators import OPERATORS, RANDOM


def record(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Recording:
    """Run `function(*inputs)` once and return what it did.

    Inputs are recognised by identity, so the function may equally close over them. Every other
    tensor that it reads is a constant, and may steer Python code; an input may not.
    """
    recorder = _Recorder()
    for position, tensor in enumerate(inputs):
        recorder.add_source("input", position, tensor)
    # The fused recurrent kernels of these libraries are opaque.
    fused = torch.backends.mkldnn, torch.backends.cudnn
    before = [backend.enabled for backend in fused]
    try:
        for backend in fused:
            backend.enabled = False  # type: ignore[attr-defined]
        with torch.enable_grad(), _PythonValueGuard(recorder), recorder:
            outputs = list(function(*inputs))
    finally:
        for backend, enabled in zip(fused, before, strict=True):
            backend.enabled = enabled  # type: ignore[attr-defined]
    return recorder.finish(outputs)


@dataclass
class _Memory:
    """A storage that tensors share. A write through one of them makes the others stale."""

    owner: Tensor
    owner_ref: Ref
    owner_layout: tuple[Any, ...]
    writable: bool
    flat: Ref | None = None
    writes: int = 0


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import decomposition_table

    return dict(decomposition_table)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.constants: list[Tensor] = []
        self.noise: dict[int, Tensor] = {}
        self.varying: set[int] = set()
        # Each entry holds its tensor, so that no id is used twice.
        self.known: dict[int, tuple[Tensor, Ref, int]] = {}
        self.memories: dict[int, _Memory] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if name == "lift_fresh":
            self.bind(args[0], self.add_constant(args[0].clone()), writable=True)
            return args[0]
        if name == "_linalg_check_errors":  # XLA reports a failed factorisation as NaN.
            return func(*args, **kwargs)
        mutates = func._schema.is_mutable
        if mutates:
            self.require_writable(func, args)
            name = name.removesuffix("_")
        # An in-place random operator reads nothing of the tensor that it fills.
        operands = args[1:] if mutates and name in RANDOM else args
        node = Node(name, *map_arguments(self.ref, Tensor, operands, kwargs), ())
        varies = torch.Tag.nondeterministic_seeded in func.tags or any(
            ref.node in self.varying for ref in node.refs()
        )
        boolean_index = name == "index" and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if boolean_index:
            return self.index_by_mask(func, *args)
        stand_in = None
        if name not in OPERATORS and name not in RANDOM and varies:
            stand_in = self.decompose(func, args, kwargs)
        result = func(*args, **kwargs)
        if name == "unsafe_split":  # Recurrent cells overwrite these parts one by one.
            result = [part.clone() for part in result]
        parts = _parts(result)
        if stand_in is not None:
            refs = [None if part is None else self.ref(part) for part in _parts(stand_in)]
        elif name in OPERATORS or name in RANDOM:
            refs = self.add_operator(node, parts)
        else:
            refs = [None if part is None else self.add_constant(part.clone()) for part in parts]
        for part, ref in zip(parts, refs, strict=False):
            if part is None or ref is None:
                continue
            if mutates and torch.Tag.inplace_view not in func.tags:
                self.write(part, ref)
            else:
                self.bind(part, self.add("detach", part, ref) if _in_no_grad() else ref)
        return result

    def index_by_mask(self, func: Any, source: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
        """A mask that never changes is a list of positions; `nonzero` refuses any other."""
        positions: list[Tensor | None] = []
        with self:
            for index in indices:
                if index is not None and index.dtype == torch.bool:
                    positions.extend(index.nonzero().unbind(1))
                else:
                    positions.append(index)
            return func(source, positions)

    def decompose(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Record `func` in terms of simpler operators."""
        if (
            func is torch.ops.aten._local_scalar_dense.default
            or func is torch.ops.aten.equal.default
        ):
            raise CompileError(_BRANCHES)
        if func in _decompositions():
            with self:
                if func._schema.is_mutable:
                    args = (args[0].clone(), *args[1:])
                result = _decompositions()[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        raise CompileError(f"the operator {func} has no translation to JAX")

    def require_writable(self, func: Any, args: Any) -> None:
        if any(argument.is_out for argument in func._schema.arguments) or not isinstance(
            args[0], Tensor
        ):
            raise CompileError(f"the operator {func} has no translation to JAX")
        self.ref(args[0])
        if not self.memory(args[0]).writable:
            raise CompileError(f"{func} changes a tensor that outlives the call")

    def add_operator(self, node: Node, parts: Sequence[Tensor | None]) -> list[Ref | None]:
        index = len(self.nodes)
        specs = tuple(None if part is None else Spec.of(part) for part in parts)
        kwargs = {key: value for key, value in node.kwargs.items() if key not in _PLACEMENT}
        self.nodes.append(node._replace(kwargs=kwargs, results=specs))
        if node.op in RANDOM:
            drawn = parts[RANDOM[node.op].noise_part]
            assert drawn is not None
            self.noise[index] = drawn.detach().clone()
        reads_values = node.op in RANDOM or not OPERATORS[node.op].creates
        if node.op in RANDOM or (
            reads_values and any(ref.node in self.varying for ref in node.refs())
        ):
            self.varying.add(index)
        return [Ref(index, part) for part in range(len(parts))]

    def add(self, op: str, like: Tensor, *args: Any) -> Ref:
        ref = self.add_operator(Node(op, args, {}, ()), [like])[0]
        assert ref is not None
        return ref

    def add_source(self, op: str, value: Any, tensor: Tensor) -> Ref:
        ref = Ref(len(self.nodes))
        self.nodes.append(Node(op, (value,), {}, (Spec.of(tensor),)))
        if op == "input":
            self.varying.add(ref.node)
            self.bind(tensor, ref, writable=False)
        return ref

    def add_constant(self, tensor: Tensor) -> Ref:
        if tensor.layout != torch.strided:
            raise CompileError("sparse tensors have no translation to JAX")
        if tensor.numel() <= INLINE_SIZE:
            return self.add_source("literal", tuple(tensor.reshape(-1).tolist()), tensor)
        self.constants.append(tensor)
        return self.add_source("constant", len(self.constants) - 1, tensor)

    def memory(self, tensor: Tensor) -> _Memory:
        return self.memories[tensor.untyped_storage()._cdata]

    def bind(self, tensor: Tensor, ref: Ref, *, writable: bool = True) -> None:
        memory = self.memories.setdefault(
            tensor.untyped_storage()._cdata, _Memory(tensor, ref, _layout(tensor), writable)
        )
        self.known[id(tensor)] = tensor, ref, memory.writes

    def ref(self, tensor: Tensor) -> Ref:
        """The node that holds the tensor's present value."""
        if id(tensor) not in self.known:
            self.bind(tensor, self.add_constant(tensor), writable=False)
        _, ref, writes = self.known[id(tensor)]
        memory = self.memory(tensor)
        if writes < memory.writes:
            ref = self.add("read_strided", tensor, memory.flat, *_layout(tensor))
            self.bind(tensor, ref)
        return ref

    def write(self, tensor: Tensor, ref: Ref) -> None:
        """Note an in-place change. The nodes added here are dropped unless an alias reads them."""
        memory = self.memory(tensor)
        unseen_by_autograd = _in_no_grad() or tensor.requires_grad < memory.owner.requires_grad
        if unseen_by_autograd and tensor.is_floating_point():
            ref = self.add("overwrite", tensor, self.previous(tensor), ref)
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        whole = tensor.new_zeros(()).expand(size)
        if memory.flat is None:
            blank = self.add("zeros", whole, (size,))
            memory.flat = self.add(
                "write_strided", whole, blank, memory.owner_ref, *memory.owner_layout
            )
        memory.flat = self.add("write_strided", whole, memory.flat, ref, *_layout(tensor))
        memory.writes += 1
        self.bind(tensor, ref)

    def previous(self, tensor: Tensor) -> Ref:
        """The value that a write replaces, with its gradient even if `tensor` is detached."""
        ref = self.ref(tensor)
        while self.nodes[ref.node].op == "detach" and not _in_no_grad():
            ref = self.nodes[ref.node].args[0]
        return ref

    def finish(self, outputs: list[Tensor]) -> Recording:
        refs = tuple(self.ref(output) for output in outputs)
        live = {ref.node for ref in refs}
        for index in reversed(range(len(self.nodes))):
            node = self.nodes[index]
            if index in live and not (node.op in OPERATORS and OPERATORS[node.op].creates):
                live.update(ref.node for ref in node.refs())
        # Numbering only the live nodes makes the graph independent of work that was thrown away.
        number = {old: new for new, old in enumerate(sorted(live))}
        constants: list[Tensor] = []
        nodes = {}

        def renumber(ref: Ref) -> Ref | None:
            return Ref(number[ref.node], ref.part) if ref.node in number else None

        for old, new in number.items():
            node = self.nodes[old]
            args, kwargs = map_arguments(renumber, Ref, node.args, node.kwargs)
            if node.op == "constant":
                constants.append(self.constants[args[0]])
                args = (len(constants) - 1,)
            nodes[new] = node._replace(args=args, kwargs=kwargs)
        graph = Graph(nodes, tuple(Ref(number[ref.node], ref.part) for ref in refs))
        noise = {number[old]: drawn for old, drawn in self.noise.items() if old in live}
        return Recording(graph, constants, outputs, noise)


_PLACEMENT = {"device", "layout", "memory_format", "non_blocking", "pin_memory", "generator"}
_BRANCHES = "Python code reads a tensor that changes between calls (as in `if`, `int` or `.numpy`)"


def _parts(result: Any) -> list[Tensor | None]:
    parts = result if isinstance(result, list | tuple) else [result]
    return [part if isinstance(part, Tensor) else None for part in parts]


def _in_no_grad() -> bool:
    """Autograd is also off inside a custom `Function`, but there forward mode is off with it."""
    return not torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled()


class _PythonValueGuard(TorchFunctionMode):
    """Catches the ways from a tensor to Python that pass no operator."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            known = self.recorder.known.get(id(args[0]))
            if known is not None and known[1].node in self.recorder.varying:
                raise CompileError(_BRANCHES)
        if func is torch.nn.functional.one_hot:  # Its range check reads the labels.
            classes = kwargs.get("num_classes", args[1] if len(args) > 1 else -1)
            if args and classes > 0:
                return (
                    args[0].unsqueeze(-1) == torch.arange(classes, device=args[0].device)
                ).long()
        return func(*args, **kwargs)
