"""Record the operators that torch code runs, with layers, activations and attention whole.

Autograd is what breaks those up, so the code runs below it. `make_fx(pre_dispatch=True)` gives
much the same graph, but imports TorchDynamo, leaves writes in place, and cannot say which values
Python read.
"""

import operator
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .aliases import Aliases
from .graph import Node, Reads, TraceError, leaves, name_of, named_arguments, substitute

aten = torch.ops.aten
Rewrite = Callable[["Recorder", Any, tuple[Any, ...], dict[str, Any]], Any]
"""Runs an operator on uncertain values in other terms, or returns `NotImplemented`."""

# With their result's shape written out, these are the same for one row as for many.
_RESHAPES = {"view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_READS_VALUE = {"_local_scalar_dense", "allclose", "equal", "is_nonzero", "item"}
_READS_MEMORY = {"tolist", "numpy", "__array__", "__dlpack__"}


def autograd(enabled: bool) -> AbstractContextManager[Any]:
    """Whether operators pass through autograd. While recording, by default they do not."""
    key = torch.DispatchKey.AutogradFunctionality
    return torch._C._SetExcludeDispatchKeyGuard(key, not enabled)


class Recorder(TorchDispatchMode):
    """Declare the inputs, run the code under `recording`, and ask for its results' `nodes`."""

    def __init__(self, rewrite: Rewrite | None = None, always: Collection[str] = ()) -> None:
        """The operators named in `always` are rewritten on certain values too."""
        super().__init__()
        self.aliases = Aliases()
        self.guards: dict[Node, Tensor] = {}
        """Values that steered Python. The graph holds only for data that give them again."""
        self._rewrite, self._always = rewrite, always
        self._seen: dict[Any, Node] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it.

    def input(self, tensor: Tensor, reads: Reads) -> Node:
        node = Node(None, shape=tensor.shape, dtype=tensor.dtype, reads=reads)
        self.aliases.bind(tensor, node)
        return node

    def random(self, draw: Callable[[], Tensor]) -> Tensor:
        """A random input, drawn while recording but not recorded."""
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            value = draw().clone()
        self.input(value, Reads.RANDOM)
        return value

    def nodes(self, structure: Any) -> Any:
        """The structure with a node in place of each tensor."""
        return substitute(structure, Tensor, self.aliases.read)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            autograd(False),
            _MemoryReads(self),
            self,
        ):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable:
            return self._write(func, args, kwargs)
        operands = map(self.aliases.read, leaves((args, kwargs), Tensor))
        if self._rewrite and (
            name_of(func) in self._always or any(n.is_uncertain for n in operands)
        ):
            with self:
                result = self._rewrite(self, func, args, kwargs)
            if result is not NotImplemented:
                return result
        return self.call(func, *args, **kwargs)

    def call(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Run and record one operator as it is."""
        with _disable_current_modes():
            result = func(*args, **kwargs)
            if name_of(func) in _READS_VALUE:
                self.guard(leaves((args, kwargs), Tensor), name_of(func))
            elif leaves(result, Tensor) and not (args and result is args[0]):
                self._bind(result, self._node(func, args, kwargs, result), args)
        return result

    def guard(self, tensors: list[Tensor], reader: str) -> None:
        for tensor in tensors:
            node = self.aliases.read(tensor)
            if node.is_uncertain:
                raise TraceError(
                    f"Python reads an uncertain value (through {reader}), so the model is no fixed "
                    "graph; use torch.where in place of a branch, or method='sampling'"
                )
            if node.reads_data:
                self.guards[node] = tensor.clone()

    def _node(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Node:
        name, tags = name_of(func), getattr(func, "tags", ())
        if name == "index":
            self.guard([i for i in args[1] if i is not None and i.dtype == torch.bool], "a mask")
        elif torch.Tag.dynamic_output_shape in tags:
            self.guard(leaves(args, Tensor)[-1:], name)
        first = args[0] if args else None
        args, kwargs = self.nodes(args), self.nodes(kwargs)
        reshapes = name in _RESHAPES and result.dtype == args[0].dtype
        if (reshapes or name in ("alias", "expand")) and result.shape == args[0].shape:
            return args[0]
        if name in ("movedim", "permute") and _keeps_order(func, args):
            return args[0]
        if reshapes:
            func, args, kwargs = aten.reshape.default, (args[0], list(result.shape)), {}
        elif name.startswith("new_") or name.endswith("_like"):  # These read only a shape.
            assert first is not None
            options = {"dtype": first.dtype, "device": first.device}
            shape = list(first.shape) if name.endswith("_like") else []
            args = (Node(aten.empty.memory_format, (shape,), options), *args[1:])
        node = Node(func, args, kwargs)
        if isinstance(result, Tensor):
            node.shape, node.dtype = result.shape, result.dtype
        if _draws(func, args, kwargs):
            node.reads |= Reads.RANDOM
        elif node.is_uncertain:  # One node for one value, so that it is known for the same source.
            key = repr(substitute((args, kwargs), Node, lambda each: f"#{each.order}"))
            node = self._seen.setdefault((func, key), node)
        return node

    def _bind(self, result: Any, node: Node, args: Any) -> None:
        if not isinstance(result, Tensor):
            for index, part in enumerate(result):
                if isinstance(part, Tensor) and not any(part is t for t in leaves(args, Tensor)):
                    item = Node(operator.getitem, (node, index), {}, part.shape, part.dtype)
                    self._bind(part, item, args)
        elif args and isinstance(args[0], Tensor) and _shares_memory(result, args[0]):
            self.aliases.bind_view(result, node, args[0])
        else:
            self.aliases.bind(result, node)

    def _write(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Record the operator's functional twin, and give its value to the tensor written to."""
        name = name_of(func)
        # That of `add_` is `add`, and that of `__iand__` is `__and__`.
        twin = getattr(aten, re.sub(r"^__i|(?<!_)_$", lambda end: end[0][:-1], name), None)
        if torch.Tag.inplace_view in func.tags and twin is not None:
            with self:
                node = self.aliases.read(twin(*args, **kwargs))
            self.aliases.bind(func(*args, **kwargs), node)
            return args[0]
        written = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        if written not in (["self"], ["out"]):
            raise TraceError(f"the operator {name} writes to {written}, which cannot be traced")
        target = kwargs["out"] if written == ["out"] else args[0]
        with self:
            if written == ["out"]:
                value = func.overloadpacket(*args, **{k: kwargs[k] for k in kwargs if k != "out"})
            elif twin is None or torch.Tag.nondeterministic_seeded in func.tags:
                value = self.call(_on_a_copy(func), *args, **kwargs)
            else:
                value = twin(*args, **kwargs)
            value = value.to(target.dtype)
        self.aliases.write(target, self.aliases.read(value))
        return (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def _keeps_order(func: Any, args: Any) -> bool:
    shape = torch.Size(range(2, len(args[0].shape) + 2))
    return func(torch.empty(()).expand(shape), *args[1:]).shape == shape


def _on_a_copy(func: Any) -> Callable[..., Tensor]:
    def twin(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return func(target.clone(), *args, **kwargs)

    vars(twin).update(tags=func.tags)
    twin.__name__ = name_of(func)
    return twin


def _draws(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
        return False
    if not hasattr(func, "_schema"):
        return True
    named = named_arguments(func, args, kwargs)
    switches = ("train", "training", "dropout", "dropout_p")  # Off, they draw nothing.
    return all(named[switch] for switch in switches if switch in named)


class _MemoryReads(TorchFunctionMode):
    """Sees the reads that bypass the dispatcher."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) not in _READS_MEMORY:
            return func(*args, **(kwargs or {}))
        with _disable_current_modes():
            self.recorder.guard(args[:1], f".{func.__name__}()")
            return func(*args, **(kwargs or {}))
