"""Which node each tensor holds, as writes through views change them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .graph import Node

aten = torch.ops.aten


@dataclass
class _Slot:
    node: Node
    parent: "_Slot | None" = None
    view: Callable[[Node], Node] | None = None
    """Makes the view again from another value of its parent."""
    seen: Node | None = None
    """The parent's value when `node` was last right."""
    only_reshapes: bool = False

    def read(self) -> Node:
        if self.parent and self.view and (parent := self.parent.read()) is not self.seen:
            self.node, self.seen = self.view(parent), parent
        return self.node


class Aliases:
    """Holds no tensor alive but the constants, so recording needs no more memory than a run."""

    def __init__(self) -> None:
        self._slots = WeakIdKeyDictionary()

    def bind(self, tensor: Tensor, node: Node) -> None:
        self._slots[tensor] = _Slot(node)

    def bind_view(self, tensor: Tensor, node: Node, parent: Tensor) -> None:
        slot, seen = self._slot(parent), self.read(parent)

        def again(source: Node, part: Node = node) -> Node:
            if part is seen:
                return source
            first = again(source, part.args[0])
            return Node(part.op, (first, *part.args[1:]), part.kwargs, part.shape, first.dtype)

        self._slots[tensor] = _Slot(node, slot, again, seen, node is seen or node.name == "reshape")

    def read(self, tensor: Tensor) -> Node:
        return self._slot(tensor).read()

    def write(self, tensor: Tensor, node: Node) -> None:
        """Call this just before `tensor` is overwritten with the value of `node`."""
        slot = self._slot(tensor)
        while True:
            old, slot.node = slot.read(), node
            if slot.parent is None or slot.view is None:
                break
            whole = slot.parent.read()
            if slot.only_reshapes:
                node = _reshape(node, whole.shape)
            else:
                size = torch.Size([whole.shape.numel()])
                flat = Node(aten.arange.default, (size[0],), {"device": tensor.device}, size)
                flat.dtype = torch.int64
                places = slot.view(_reshape(flat, whole.shape))
                parts = (_reshape(whole, size), [places], node)
                node = _reshape(
                    Node(aten.index_put.default, parts, {}, size, whole.dtype), whole.shape
                )
            slot.seen, slot = node, slot.parent
        if old.value is not None:
            old.value = old.value.clone()

    def _slot(self, tensor: Tensor) -> _Slot:
        if tensor not in self._slots:
            # An alias, since `Parameters.active` points the tensor itself elsewhere afterwards.
            self.bind(tensor, Node(None, (), {}, tensor.shape, tensor.dtype, value=tensor.detach()))
        return self._slots[tensor]


def _reshape(node: Node, shape: torch.Size) -> Node:
    return Node(aten.reshape.default, (node, list(shape)), {}, shape, node.dtype)
