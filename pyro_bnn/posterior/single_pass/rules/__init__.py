"""How each operator acts on means and variances. To add one, enter it in its family's file."""

from typing import Any

import torch

from ...tracing.graph import name_of
from ...tracing.record import Recorder
from . import activations, elementwise, layers, moves, norms, pooling, reductions
from .table import REWRITES, RULES

__all__ = [
    "RULES",
    "activations",
    "elementwise",
    "layers",
    "moves",
    "norms",
    "pooling",
    "reductions",
    "to_known_operators",
]

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd


def to_known_operators(recorder: Recorder, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Rewrite an operator, or else break it up if it has no rule and torch defines it by others."""
    name = name_of(op)
    if name in REWRITES:
        result = REWRITES[name](recorder, op, *args, **kwargs)
        if result is not NotImplemented:
            return result
    if name not in RULES and op.has_kernel_for_dispatch_key(_COMPOSITE):
        return op._op_dk(_COMPOSITE, *args, **kwargs)
    return NotImplemented
