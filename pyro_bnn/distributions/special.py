"""The regularised incomplete gamma function and its inverse, differentiable in both arguments.

torch lacks the inverse, and the derivative in the shape. Each is an operator of our own here, with
an entry in the compile layer's table.
"""

from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("pyro_bnn", "DEF")
_LIBRARY.define("gammainc(Tensor a, Tensor x) -> Tensor")
_LIBRARY.define("gammaincinv(Tensor a, Tensor p) -> Tensor")


def gammainc(a: Tensor, x: Tensor) -> Tensor:
    """The probability that a Gamma(a, 1) value lies below `x`."""
    return _Gammainc.apply(*torch.broadcast_tensors(a, x))


def gammaincinv(a: Tensor, p: Tensor) -> Tensor:
    """The `x` at which `gammainc(a, x)` is `p`."""
    return _Gammaincinv.apply(*torch.broadcast_tensors(a, p))


def _inverse(a: Tensor, p: Tensor) -> Tensor:
    from scipy import special

    arrays = (tensor.double().numpy(force=True) for tensor in (a, p))
    return torch.as_tensor(special.gammaincinv(*arrays)).to(p).clamp(min=torch.finfo(p.dtype).tiny)


def _batched(operator: Any) -> Any:
    def rule(info: Any, dims: tuple[int | None, ...], *tensors: Tensor) -> tuple[Tensor, int]:
        moved = (
            t[None] if d is None else t.movedim(d, 0) for t, d in zip(tensors, dims, strict=True)
        )
        return operator(*torch.broadcast_tensors(*moved)), 0

    return rule


for _name, _kernel in (("gammainc", torch.special.gammainc), ("gammaincinv", _inverse)):
    _LIBRARY.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_vmap(
        f"pyro_bnn::{_name}", _batched(getattr(torch.ops.pyro_bnn, _name)), lib=_LIBRARY
    )


def _slopes(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The derivatives in `a`, by a central difference, and in `x`; in float64."""
    a, x = a.double(), x.double()
    step = 1e-4 * torch.minimum(a, a.sqrt())
    above, below = a + step, a - step
    # Each tail is differenced where it is the small one, and so keeps its digits.
    lower = torch.special.gammainc(above, x) - torch.special.gammainc(below, x)
    upper = torch.special.gammaincc(below, x) - torch.special.gammaincc(above, x)
    density = (torch.xlogy(a - 1, x) - x - a.lgamma()).exp()
    return torch.where(x < a, lower, upper) / (2 * step), density


class _Gammainc(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, x: Tensor) -> Tensor:
        return torch.ops.pyro_bnn.gammainc(a, x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple((gradient * slope).to(gradient) for slope in _slopes(*ctx.saved_tensors))


class _Gammaincinv(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, p: Tensor) -> Tensor:
        return torch.ops.pyro_bnn.gammaincinv(a, p)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        by_a, by_x = _slopes(*ctx.saved_tensors)
        return (-gradient * by_a / by_x).to(gradient), (gradient / by_x).to(gradient)
