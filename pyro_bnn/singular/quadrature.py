"""The exact posterior and free energy of the two-weight model.

Given b, the model is a linear regression on `t = tanh(b * x)`, which the data enter only through
`t·t` and `t·y`. So a is integrated in closed form, and b by the trapezoid rule.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..model.description import BLOCK_ELEMENTS

_LOG_2PI = math.log(2 * math.pi)


def two_weight_free_energy(x: Any, y: Any) -> float:
    """-log evidence of the model of `two_weight` on the rows `x` and `y`, by quadrature."""
    x, y = _rows(x, y)
    # The integrand is no narrower than about 1 / |x|, and the rule is then exact to rounding.
    step, limit = 0.1 / max(float(x.norm()), 2.0), 4.0
    log_terms = x.new_empty(0)
    while not len(log_terms) or log_terms[-1] > log_terms.max() - 20:
        limit *= 2
        b = step * (torch.arange(len(log_terms), round(limit / step)).to(x) + 0.5)
        precision, shift, rest = _given_b(x, y, b)
        log_terms = torch.cat([log_terms, rest + (shift**2 / precision - precision.log()) / 2])
    # Negative b are the mirror image.
    return -float(log_terms.logsumexp(0)) - math.log(2 * step) - _LOG_2PI / 2


def two_weight_density(x: Any, y: Any, a: Any, b: Any) -> Tensor:
    """The posterior density of the model of `two_weight` on a grid, shaped `(len(b), len(a))`."""
    x, y = _rows(x, y)
    a, b = (torch.as_tensor(values).to(x).reshape(-1) for values in (a, b))
    precision, shift, rest = (term[:, None] for term in _given_b(x, y, b))
    return (rest + shift * a - precision * a**2 / 2 + two_weight_free_energy(x, y)).exp()


def _given_b(x: Tensor, y: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each b, the terms of the log joint `rest + shift * a - precision * a² / 2`."""
    features = (torch.outer(part, x).tanh() for part in b.split(BLOCK_ELEMENTS // len(x) + 1))
    squares, shift = torch.cat([torch.stack([t.square().sum(1), t @ y]) for t in features], 1)
    return squares + 1, shift, -(y @ y + b**2 + (len(x) + 2) * _LOG_2PI) / 2


def _rows(x: Any, y: Any) -> tuple[Tensor, Tensor]:
    x, y = (torch.as_tensor(each).detach().to("cpu", torch.float64) for each in (x, y))
    if any(each.shape not in ((x.numel(),), (x.numel(), 1)) for each in (x, y)) or not len(x):
        raise ValueError(
            f"x and y must each hold one number a row, but have the shapes {tuple(x.shape)} and "
            f"{tuple(y.shape)}"
        )
    if not (x.isfinite().all() and y.isfinite().all()):
        raise ValueError("x and y must be finite")
    return x.reshape(-1), y.reshape(-1)
