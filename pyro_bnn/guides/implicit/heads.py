"""Linear maps from the trunk's features to a site's shift, in units of the site's own noise."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn

MAX_DENSE = 2**18
"""Beyond these entries, a matrix layer takes a dense head's place. Saved files rest on it."""


class Head(nn.Module, ABC):
    """A matrix M of (values, features). Each method takes the scale of the site's noise.

    Parameters start at the size `unit`, which sets how soon steps of Adam can turn them.
    """

    gain: Tensor

    @abstractmethod
    def forward(self, features: Tensor, scale: Tensor) -> Tensor:
        """`M @ features`, in the site's shape."""

    @abstractmethod
    def adjoint(self, values: Tensor, scale: Tensor) -> Tensor:
        """`Mᵀ @ values`, for one tensor in the site's shape."""

    @abstractmethod
    def gram(self, scale: Tensor) -> Callable[[Tensor], Tensor]:
        """The product of rows of features with `Mᵀ @ M`, in float64."""


class DenseHead(Head):
    """It starts at `mixing`, whose rows have norm one, and shifts each value by `spread`."""

    def __init__(self, mixing: Tensor, spread: Tensor, unit: float) -> None:
        super().__init__()
        self.register_buffer("gain", torch.tensor(mixing.shape[1] ** -0.5 / unit))
        self.mixing = nn.Parameter(mixing / self.gain)
        self.log_spread = nn.Parameter(spread.log().reshape(-1, 1))

    def _matrix(self, scale: Tensor) -> Tensor:
        return self.mixing * (self.gain * self.log_spread.exp() / scale.reshape(-1, 1))

    def forward(self, features: Tensor, scale: Tensor) -> Tensor:
        return (features @ self._matrix(scale).T).reshape(features.shape[:-1] + scale.shape)

    def adjoint(self, values: Tensor, scale: Tensor) -> Tensor:
        return values.reshape(-1) @ self._matrix(scale).to(values)

    def gram(self, scale: Tensor) -> Callable[[Tensor], Tensor]:
        matrix = self._matrix(scale).double()
        return lambda rows: rows @ matrix.T @ matrix


class MatrixHead(Head):
    """`L @ X @ R`, for a small matrix X of the features. Its Gram matrix is a Kronecker product."""

    def __init__(self, shape: torch.Size, features: int, unit: float) -> None:
        super().__init__()
        size = shape.numel()
        rows = shape[0] if len(shape) > 1 else _near_root(size)
        side = math.ceil(math.sqrt(features))
        self.core_shape = min(rows, side), min(size // rows, side)
        self.left = nn.Parameter(unit * torch.randn(rows, self.core_shape[0]))
        self.right = nn.Parameter(unit * torch.randn(self.core_shape[1], size // rows))
        self.core = nn.Parameter(unit * torch.randn(math.prod(self.core_shape), features))
        self.register_buffer("gain", torch.tensor(self.core.numel() ** -0.5 / unit**3))

    def forward(self, features: Tensor, scale: Tensor) -> Tensor:
        core = (self.gain * features @ self.core.T).unflatten(-1, self.core_shape)
        return (self.left @ core @ self.right).reshape(features.shape[:-1] + scale.shape)

    def adjoint(self, values: Tensor, scale: Tensor) -> Tensor:
        left, core, right = (each.to(values) for each in (self.left, self.core, self.right))
        return self.gain * (left.T @ values.reshape(len(left), -1) @ right.T).reshape(-1) @ core

    def gram(self, scale: Tensor) -> Callable[[Tensor], Tensor]:
        left, core, right = self.left.double(), self.gain * self.core.double(), self.right.double()
        left, right = left.T @ left, right @ right.T
        return lambda rows: (
            (left @ (rows @ core.T).unflatten(-1, self.core_shape) @ right).flatten(-2) @ core
        )


def _near_root(size: int) -> int:
    return next(rows for rows in range(math.isqrt(size), 0, -1) if size % rows == 0)
