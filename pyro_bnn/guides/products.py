"""Recognise where a model multiplies a batch of vectors by a weight."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

MATMULS = {torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__}
LINEAR_LAYERS = {torch.nn.functional.linear, torch.conv1d, torch.conv2d, torch.conv3d}
TRANSPOSED_LAYERS = {torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d}


class Product(NamedTuple):
    x: Tensor
    weight: Tensor
    transposed: bool
    """Whether the weight is stored (outputs, inputs), as for `F.linear`."""


def as_product(func: Any, args: Any) -> Product | None:
    linear = func is torch.nn.functional.linear
    if (linear or func in MATMULS) and len(args) > 1 and args[0].dim() == 2 >= args[1].dim():
        return Product(args[0], args[1], linear)
    return None


class Uses(TorchFunctionMode):
    """Counts the computations that read each watched tensor, and keeps its last product."""

    def __init__(self, watched: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.names = {id(tensor): name for name, tensor in watched.items()}
        self.counts: Counter[str] = Counter()
        self.products: dict[str, tuple[Product, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(result)):
            leaves = pytree.tree_leaves((args, kwargs))
            self.counts.update(self.names[id(leaf)] for leaf in leaves if id(leaf) in self.names)
        product = as_product(func, args)
        if product is not None and id(product.weight) in self.names:
            self.products[self.names[id(product.weight)]] = product, result
            return result.clone()  # The next layer may work in place.
        return result
