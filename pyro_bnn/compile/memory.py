"""Which node holds each tensor's present value, given views and in-place writes.

Tensors that share memory share values, but only those of one *family* share gradients: a view joins
the family of its base, and `detach` founds a new one. A write is merely logged. When a tensor that
it left stale is read, the log is replayed on a flat copy of the memory, as that family sees it.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from .builder import Builder
from .graph import Ref, Spec


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class _Write(NamedTuple):
    layout: _Layout
    value: Ref
    family: "_Family | None"
    """The family whose gradient follows the write."""


@dataclass
class _Memory:
    start: int
    spec: Spec
    writable: bool
    writes: list[_Write] = field(default_factory=list)
    """The first is the making of the tensor that owns the memory."""

    def layout(self, tensor: Tensor) -> _Layout:
        offset = int(tensor.storage_offset()) - self.start
        return _Layout(tuple(tensor.shape), tensor.stride(), offset)


@dataclass
class _Family:
    memory: _Memory
    flat: Ref | None = None
    replayed: int = 0


class _Entry(NamedTuple):
    tensor: Tensor
    """Held so that its id is not used again."""
    family: _Family
    value: Ref | None = None
    writes: int = 0
    """How much of the log `value` reflects."""


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class Values:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._entries: dict[int, _Entry] = {}
        self._writable: dict[int, _Memory] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._entries

    def own(self, tensor: Tensor, value: Ref, *, writable: bool) -> None:
        """Enter a tensor that is no view of a known one."""
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        flat = Spec((last + 1 if tensor.numel() else 0,), tensor.dtype)
        memory = _Memory(int(tensor.storage_offset()), flat, writable)
        if writable:
            self._writable[_address(tensor)] = memory
        self._entries[id(tensor)] = _Entry(tensor, _Family(memory))
        self.write(tensor, value, tracked=True)

    def enter(self, tensor: Tensor, value: Ref | None, base: object, *, detached: bool) -> None:
        """Enter a result, which may be a view of `base`. A view needs no `value` of its own."""
        if detached and value is not None:
            value = self._builder.add("detach", Spec.of(tensor), value)
        if isinstance(base, Tensor) and base in self and _address(base) == _address(tensor):
            family = self._entry(base).family
            family = _Family(family.memory) if detached else family
            self._entries[id(tensor)] = _Entry(tensor, family, value, len(family.memory.writes))
        else:
            assert value is not None
            self.own(tensor, value, writable=True)

    def write(self, tensor: Tensor, value: Ref, *, tracked: bool) -> None:
        """Log an in-place change, which autograd sees only if it is `tracked`."""
        family = self._entry(tensor).family
        writes = family.memory.writes
        writes.append(_Write(family.memory.layout(tensor), value, family if tracked else None))
        if tracked:
            self._entries[id(tensor)] = _Entry(tensor, family, value, len(writes))

    def is_writable(self, tensor: Tensor) -> bool:
        return self._entry(tensor).family.memory.writable

    def ref(self, tensor: Tensor) -> Ref:
        _, family, value, writes = self._entry(tensor)
        memory = family.memory
        if value is None or writes < len(memory.writes):
            value = self._read(self._replay(family), memory, memory.layout(tensor))
            self._entries[id(tensor)] = _Entry(tensor, family, value, len(memory.writes))
        return value

    def varies(self, tensor: Tensor) -> bool:
        return tensor in self and self._builder.varies(self.ref(tensor))

    def _entry(self, tensor: Tensor) -> _Entry:
        if tensor not in self:
            constant = self._builder.add_constant(tensor)
            if memory := self._writable.get(_address(tensor)):  # As `nn.Parameter(x)` makes.
                self._entries[id(tensor)] = _Entry(tensor, _Family(memory))
            else:
                self.own(tensor, constant, writable=False)
        return self._entries[id(tensor)]

    def _read(self, flat: Ref, memory: _Memory, layout: _Layout) -> Ref:
        return self._builder.add(
            "read_strided", Spec(layout.shape, memory.spec.dtype), flat, *layout
        )

    def _replay(self, family: _Family) -> Ref:
        memory, add = family.memory, self._builder.add
        flat = family.flat or add("zeros", memory.spec)
        for layout, value, writer in memory.writes[family.replayed :]:
            if writer is not family and memory.spec.dtype.is_floating_point:
                old = self._read(flat, memory, layout)
                value = add("overwrite", Spec(layout.shape, memory.spec.dtype), old, value)
            flat = add("write_strided", memory.spec, flat, value, *layout)
        family.flat, family.replayed = flat, len(memory.writes)
        return flat
