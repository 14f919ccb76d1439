"""Record the ATen operators that a torch function runs.

`make_fx` does a similar job, but its first call imports TorchDynamo, which takes longer than a
whole small fit, and it cannot tell a value that may change from one that is fixed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from .builder import Builder
from .graph import CompileError, Node, Recording, Ref, Spec, map_arguments
from .memory import Values
from .operators import OPERATORS, RANDOM
from .python_calls import READS_VALUE, PythonCalls

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_PLACEMENT = {"device", "layout", "memory_format", "non_blocking", "pin_memory", "generator"}


def record(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Recording:
    """Run `function(*inputs)` once and return what it did.

    Inputs are recognised by identity, so the function may equally close over them. Every other
    tensor that it reads is a constant, and may steer Python code; an input may not.
    """
    recorder = _Recorder()
    builder, values = recorder.builder, recorder.values
    for position, tensor in enumerate(inputs):
        values.own(tensor, builder.add("input", Spec.of(tensor), position), writable=False)
    calls = PythonCalls(values, recorder.refuse)
    with _unfused(), torch.enable_grad(), calls, recorder:
        outputs = list(function(*inputs))
    calls.require_no_selection(outputs)
    if recorder.refusal is not None:  # The function caught it, and so left its true path.
        raise recorder.refusal
    return builder.finish([values.ref(output) for output in outputs], outputs)


@contextmanager
def _unfused() -> Iterator[None]:
    """cuDNN's fused recurrent kernels are opaque."""
    cudnn: Any = torch.backends.cudnn
    before, cudnn.enabled = cudnn.enabled, False
    try:
        yield
    finally:
        cudnn.enabled = before


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.builder = Builder()
        self.values = Values(self.builder)
        self.refusal: CompileError | None = None
        self.decomposing: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it.

    def refuse(self, reason: str) -> NoReturn:
        if self.decomposing:  # The user knows the outermost operator, and none of its parts.
            reason = _unknown(self.decomposing[0])
        self.refusal = CompileError(reason)
        raise self.refusal

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _name(func)
        if name == "lift_fresh":
            self.values.own(args[0], self.builder.add_constant(args[0].clone()), writable=True)
            return args[0]
        if kwargs.get("generator") is not None:
            self.refuse("it draws from a `torch.Generator` of its own")
        if name == "_linalg_check_errors":  # XLA reports a failed factorisation as NaN.
            return func(*args, **kwargs)
        # Autograd expands these before they come here, except within a decomposition.
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        masks = list(filter(_is_mask, args[1])) if name in ("index", "index_put") else []
        # Writing through a mask has a fixed shape even if the mask changes.
        if masks and (name == "index" or not any(map(self.values.varies, masks))):
            with self:
                return func(args[0], _positions(args[1]), *args[2:], **kwargs)
        if name == "masked_select":
            with self:
                source, mask = torch.broadcast_tensors(*args)
                return source[mask]
        if name == "native_batch_norm" and args[5] and args[3] is not None:
            self.refuse("batch normalisation in training mode changes its running statistics")
        if func._schema.is_mutable:
            self.require_writable(func, args)
        return self.call(func, name, args, kwargs)

    def call(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        mutates = func._schema.is_mutable
        # An in-place random operator reads nothing of the tensor that it fills.
        operands = args[1:] if mutates and name in RANDOM else args
        options = {key: value for key, value in kwargs.items() if key not in _PLACEMENT}
        operands, options = map_arguments(self.values.ref, Tensor, operands, options)
        node = Node(name, operands, options, ())
        in_table = name in OPERATORS or name in RANDOM
        draws = torch.Tag.nondeterministic_seeded in func.tags
        if draws and not in_table:
            self.refuse(_unknown(func))
        varies = any(map(self.builder.varies, node.refs()))
        is_plain_view = name in ("as_strided", "unfold")  # Their layout says all.
        stand_in = None
        if varies and not in_table and not is_plain_view:
            stand_in = self.decompose(func, name, args, kwargs)

        result = func(*args, **kwargs)
        if name == "unsafe_split":  # Recurrent cells overwrite these parts one by one.
            result = [part.clone() for part in result]
        parts = _parts(result)
        refs: Sequence[Ref | None]
        if in_table:
            refs = self.builder.add_call(node, parts)
        elif is_plain_view:
            refs = [None]
        elif varies:
            refs = [None if p is None else self.values.ref(p) for p in _parts(stand_in)]
        else:
            refs = [None if p is None else self.builder.add_constant(p.clone()) for p in parts]

        base, no_grad = args[0] if args else None, _in_no_grad()
        for part, ref in zip(parts, refs, strict=False):
            if part is None or (ref is None and not is_plain_view):
                continue
            if not mutates:
                self.values.enter(part, ref, base, detached=no_grad or name == "detach")
            elif torch.Tag.inplace_view in func.tags:
                self.values.enter(part, ref, base, detached=False)
            elif ref is not None:
                self.values.write(part, ref, tracked=not no_grad)
        return result

    def decompose(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Record `func` in terms of simpler operators, and leave its arguments as they were."""
        if torch.Tag.data_dependent_output in func.tags:
            self.refuse(READS_VALUE)
        if torch.Tag.dynamic_output_shape in func.tags:
            self.refuse(f"the shape of the result of {func} depends on changing values")
        if func._schema.is_mutable:
            simpler = getattr(torch.ops.aten, name, None)
        elif func.namespace == "prims":  # What torch's decompositions are written in.
            simpler = func.impl_aten
        else:
            simpler = decomposition_table.get(func)
        if simpler is None or func in self.decomposing:
            self.refuse(_unknown(func))
        self.decomposing.append(func)
        try:
            with self:
                result = simpler(*args, **kwargs)
                if result is NotImplemented:
                    self.refuse(_unknown(func))
                return result.to(args[0].dtype) if func._schema.is_mutable else result
        finally:
            self.decomposing.pop()

    def require_writable(self, func: Any, args: Any) -> None:
        written = [
            a.alias_info is not None and a.alias_info.is_write for a in func._schema.arguments
        ]
        if any(written[1:]) or not (args and isinstance(args[0], Tensor)):
            self.refuse(_unknown(func))
        if not self.values.is_writable(args[0]):
            self.refuse(f"{func} changes a tensor that outlives the call")


def _name(func: Any) -> str:
    """The key in the table: `add` for ATen's `add` and `add_`, and `library.name` for others."""
    name = func.overloadpacket.__name__
    if func._schema.is_mutable:
        name = name.removesuffix("_")
    return name if func.namespace == "aten" else f"{func.namespace}.{name}"


def _unknown(func: Any) -> str:
    return f"the operator {func} has no translation to JAX"


def _parts(result: Any) -> list[Tensor | None]:
    parts = result if isinstance(result, list | tuple) else [result]
    return [part if isinstance(part, Tensor) else None for part in parts]


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _positions(indices: Sequence[Any]) -> list[Tensor | None]:
    """A mask that never changes is a list of positions; `nonzero` refuses any other."""
    return [
        position
        for index in indices
        for position in (index.nonzero().unbind(1) if _is_mask(index) else [index])
    ]


def _in_no_grad() -> bool:
    """Autograd is also off inside a custom `Function`, but there forward mode is off with it."""
    return torch.is_inference_mode_enabled() or (
        not torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled()
    )
