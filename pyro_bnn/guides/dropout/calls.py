"""Take over every torch call that applies dropout, and hold normalisation statistics fixed."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .masks import Masks, Request

# Minus the value at which SELU saturates, which alpha dropout gives to a dropped unit.
_SATURATION = 1.7580993408473766

_ELEMENTWISE = {
    *(functional.dropout, torch.dropout, torch.dropout_),
    *(functional.alpha_dropout, torch.alpha_dropout, torch.alpha_dropout_),
}
_BY_CHANNEL = {
    *(functional.dropout1d, functional.dropout2d, functional.dropout3d),
    *(torch.feature_dropout, torch.feature_dropout_, functional.feature_alpha_dropout),
    *(torch.feature_alpha_dropout, torch.feature_alpha_dropout_),
}
_BATCHED_DIMS: dict[Any, int] = {functional.dropout1d: 3, functional.dropout3d: 5}
_USE_BATCH: dict[Any, str] = {
    functional.batch_norm: "training",
    functional.instance_norm: "use_input_stats",
}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}


class OwnDropout(TorchFunctionMode):
    """Gives the network's own dropout its masks. `force` applies it even if a call says not to."""

    def __init__(self, masks: Masks, *, force: bool) -> None:
        super().__init__()
        self.masks, self.force = masks, force
        self.applied = 0
        self.declined = 0
        """How many calls were told that it is not training."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ELEMENTWISE or func in _BY_CHANNEL:
            return self._dropout(func, *args, **kwargs)
        if func in _RECURRENT:
            return self._recurrent(func, *args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if func is functional.multi_head_attention_forward:
            return self._multi_head(func, types, _by_name(func, args, kwargs))
        if func in _USE_BATCH:
            named = _by_name(func, args, kwargs)
            tracked = named["running_mean"] is not None
            return func(**named | ({_USE_BATCH[func]: False} if tracked else {}))
        if func is torch.native_dropout:
            raise ValueError("Dropout cannot take over torch.native_dropout; call F.dropout")
        return self.other(func, args, kwargs)

    def other(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Any call that has no dropout of its own."""
        return func(*args, **kwargs)

    def rate(self, p: float, training: bool) -> float:
        """The probability to use where the network asks for `p`."""
        if not 0 <= p <= 1:
            raise ValueError(f"a dropout probability lies between 0 and 1, not at {p}")
        if training or self.force:
            return p
        self.declined += p > 0
        return 0.0

    def rate_before(self, x: Tensor, weights: Any, own: float) -> float:
        """That before one layer of a recurrent stack, where the network asks for `own`."""
        return own

    def drop(self, request: Request, *, alpha: bool = False) -> Tensor:
        x, p = request.x, request.p
        if p == 0:
            return x
        self.applied += 1
        keep = self.masks(request)
        if keep is None:
            return x
        if p == 1:
            return x * 0
        if not alpha:
            return x * (keep.to(x.dtype) / (1 - p))
        scale = ((_SATURATION**2 * p + 1) * (1 - p)) ** -0.5
        return (torch.where(keep, x, -_SATURATION) + _SATURATION * p) * scale

    def _dropout(
        self, func: Any, input: Tensor, p: float, train: bool = True, **options: bool
    ) -> Tensor:
        axes = input.dim()
        if func in _BY_CHANNEL:
            axes = min(axes, 2 if _BATCHED_DIMS.get(func, axes) == axes else 1)
        request = Request(input, self.rate(p, options.get("training", train)), axes)
        result = self.drop(request, alpha="alpha" in func.__name__)
        in_place = options.get("inplace", func.__name__.endswith("_"))
        return input.copy_(result) if in_place and result is not input else result

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        p = self.rate(dropout_p, True)
        if p == 0:
            arguments = query, key, value, attn_mask, 0.0, is_causal
            return self.other(functional.scaled_dot_product_attention, arguments, options)
        if options.get("enable_gqa"):
            key, value = (
                each.repeat_interleave(query.shape[-3] // each.shape[-3], -3)
                for each in (key, value)
            )
        scale = options.get("scale")
        scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=key.device).tril()
        if attn_mask is not None and attn_mask.dtype is torch.bool:
            scores = torch.where(attn_mask, scores, -math.inf)
        elif attn_mask is not None:
            scores = scores + attn_mask
        blind = (scores == -math.inf).all(-1, keepdim=True)  # Such a query's output is zero.
        weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
        return self.drop(Request(weights, p, weights.dim())) @ value

    def _multi_head(self, func: Any, types: Any, named: dict[str, Any]) -> Any:
        """A mode sees this function whole, so it must ask to see the calls inside."""
        named |= {"dropout_p": self.rate(named["dropout_p"], named["training"]), "training": True}
        if not self.looks_inside(named["dropout_p"]):
            return func(**named)
        if not hasattr(torch.overrides, "redispatch_function"):
            raise ValueError("dropout inside nn.MultiheadAttention needs torch 2.13 or newer")
        with self:
            return torch.overrides.redispatch_function(func, types, (), named)

    def looks_inside(self, p: float) -> bool:
        """Whether attention with the dropout probability `p` has anything to drop."""
        return p > 0

    def _recurrent(self, func: Callable[..., Any], x: Tensor, *rest: Any) -> Any:
        """One layer at a time, with our dropout between them."""
        packed = isinstance(rest[2], list | tuple)
        sizes, rest = (rest[:1], rest[1:]) if packed else ((), rest)
        state, weights, biased, layers, p, training, both_ways, *batch_first = rest
        p = self.rate(p, training) if layers > 1 else 0.0
        steps = torch.repeat_interleave(sizes[0]) if packed else None
        width, ways = len(weights) // layers, 1 + both_ways
        finals = []
        for layer in range(layers):
            own = weights[layer * width : (layer + 1) * width]
            part = slice(layer * ways, (layer + 1) * ways)
            start = state[part] if isinstance(state, Tensor) else [each[part] for each in state]
            rate = self.rate_before(x, own, p if layer else 0.0)
            x = self.drop(Request(x, rate, x.dim(), steps))
            options = biased, 1, 0.0, training, both_ways, *batch_first
            x, *final = self.other(func, (x, *sizes, start, own, *options), {})
            finals.append(final)
        return x, *(self.other(torch.cat, (parts,), {}) for parts in zip(*finals, strict=True))


def _by_name(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(func).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)
