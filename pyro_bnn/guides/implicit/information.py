"""What the weights tell of the noise behind them: ½ log det(I + JᵀJ), for a whitened Jacobian J.

The two matrix-free forms touch J only through its products with vectors. Both rest on Lanczos
iterations, which run until their residual shows that they have converged.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Product = Callable[[Tensor], Tensor]
"""From a vector v to (I + JᵀJ) v, differentiably."""

TOLERANCE = 1e-2


def exact(precision: Tensor) -> Tensor:
    """From the matrix I + JᵀJ itself."""
    return torch.linalg.cholesky(precision).diagonal(0, -2, -1).log().sum(-1)


def by_probe(product: Product, like: Tensor) -> Tensor:
    """An unbiased value and gradient, from one random probe (Hutchinson; Golub and Meurant)."""
    probe = torch.randint_like(like, 2) * 2 - 1
    ritz = _lanczos(product, probe, lambda ritz: ritz.residuals @ (ritz.shares / ritz.values))
    value = len(probe) * ritz.shares.square() @ ritz.values.log()
    solution = probe.norm() * (ritz.shares / ritz.values) @ ritz.vectors
    slope = solution @ product(probe)  # Its gradient is that of the log determinant, on average.
    return (value + slope - slope.detach()) / 2


def by_smallest(product: Product, like: Tensor) -> Tensor:
    """The lower bound that gives every direction J's smallest singular value."""
    ritz = _lanczos(product, torch.randn_like(like), lambda r: 10 * r.residuals[0] / r.values[0])
    vector = ritz.vectors[0]
    return len(like) / 2 * (vector @ product(vector)).log()


class _Ritz(NamedTuple):
    values: Tensor
    vectors: Tensor
    shares: Tensor
    """The start's coordinate along each vector."""
    residuals: Tensor


@torch.no_grad()
def _lanczos(product: Product, start: Tensor, error: Callable[[_Ritz], Tensor]) -> _Ritz:
    basis, images = (start / start.norm())[None], start.new_empty(0, len(start))
    while True:
        images = torch.cat([images, product(basis[-1])[None]])
        values, rotation = torch.linalg.eigh(basis @ images.T)
        rest = images[-1]
        for _ in range(2):  # Once leaves too much rounding.
            rest = rest - basis @ rest @ basis
        ritz = _Ritz(values, rotation.T @ basis, rotation[0], rest.norm() * rotation[-1])
        if len(basis) == len(start) or not error(ritz).abs() > TOLERANCE:
            return ritz
        basis = torch.cat([basis, (rest / rest.norm())[None]])
