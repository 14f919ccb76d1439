"""Covariances of weights. Each block covers some sites, and blocks are independent."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..tracing.graph import TraceError

Shapes = dict[str, torch.Size]
FEW_UNITS = 32
"""Up to this width, the covariance of a layer's outputs costs little."""


class CorrelatedLayers(TraceError):
    """Dropping the correlations could inflate the variance thousands of times."""


@dataclass(frozen=True)
class Block(ABC):
    """A covariance `L Lᵀ` over the flattened sites, one after another. Leading axes are kept."""

    shapes: Shapes

    @property
    def size(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    @abstractmethod
    def colour(self, noise: Tensor) -> Tensor:
        """`L noise`, which makes standard normal noise a draw."""

    @abstractmethod
    def whiten(self, gradient: Tensor) -> Tensor:
        """`Lᵀ gradient`, whose inner products are the covariances of linear functions."""

    @property
    @abstractmethod
    def marginals(self) -> Tensor:
        """Each value's variance."""

    @cached_property
    def log_det(self) -> Tensor:
        """That of `L`."""
        return self._log_det()

    @abstractmethod
    def _log_det(self) -> Tensor: ...

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split([shape.numel() for shape in self.shapes.values()], -1)
        pairs = zip(self.shapes.items(), parts, strict=True)
        return {name: part.reshape(flat.shape[:-1] + shape) for (name, shape), part in pairs}


@dataclass(frozen=True)
class Diagonal(Block):
    variances: Tensor

    def colour(self, noise: Tensor) -> Tensor:
        return noise * self.variances.sqrt()

    def whiten(self, gradient: Tensor) -> Tensor:
        return gradient * self.variances.sqrt()

    @property
    def marginals(self) -> Tensor:
        return self.variances

    def _log_det(self) -> Tensor:
        return self.variances.log().sum() / 2


@dataclass(frozen=True)
class Correlated(Block):
    """A block that a single pass can use only as the weights of one layer."""

    @abstractmethod
    def through(
        self, index: Tensor, mean: Tensor, spread: Tensor | None, *, covariance: bool
    ) -> Tensor:
        """The variances, or the covariance, that the weights add to `W a`.

        `index` holds the place of each of `W`'s elements in the block. `a` has the `mean`, and
        for `spread` its variances, its covariance, or None.
        """

    def onto(self, index: Tensor, mean: Tensor, matrix: Tensor) -> Tensor:
        """The covariance of `matrix · W a`, for a certain `a`."""
        return matrix @ self.through(index, mean, None, covariance=True) @ matrix.mT

    def refuse(self) -> TraceError:
        names = list(self.shapes)
        listed = ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")
        return CorrelatedLayers(
            f"a single pass needs independent layers, but the covariance of {listed} is not that "
            "of one linear or convolutional layer; use method='linearised'"
        )


@dataclass(frozen=True)
class Full(Correlated):
    factor: Tensor

    def colour(self, noise: Tensor) -> Tensor:
        return noise @ self.factor.T

    def whiten(self, gradient: Tensor) -> Tensor:
        return gradient @ self.factor

    @property
    def marginals(self) -> Tensor:
        return self.factor.square().sum(1)

    def _log_det(self) -> Tensor:
        return _log_det(self.factor)

    def through(
        self, index: Tensor, mean: Tensor, spread: Tensor | None, *, covariance: bool
    ) -> Tensor:
        rows = self.factor[index]
        pairs = "kiz,ljz->klij" if covariance else "kiz,kjz->kij"
        between = torch.einsum(pairs, rows, rows)
        units, inputs = between.shape[:-2], index.shape[1]
        between = between.reshape(-1, inputs, inputs)
        halves = torch.nn.functional.linear(mean, between.flatten(0, 1)).unflatten(-1, (-1, inputs))
        total = (halves @ mean[..., None])[..., 0]
        if spread is not None and spread.dim() > mean.dim():
            total = total + spread.flatten(-2) @ between.flatten(1).T
        elif spread is not None:
            total = total + spread @ between.diagonal(0, 1, 2).T
        return total.unflatten(-1, units) if covariance else total.relu()


@dataclass(frozen=True)
class Kronecker(Correlated):
    """A matrix `rows · Z · columnsᵀ`, where `Z` has independent elements with the `variances`.

    The matrix has a row for each slice of the first site, or of its transpose, and any second
    site is its last column.
    """

    rows: Tensor
    columns: Tensor
    variances: Tensor
    transposed: bool = False

    @cached_property
    def order(self) -> Tensor:
        """The place in the block of each element of the matrix."""
        return matrix_order(self.shapes, len(self.rows), self.transposed).to(self.rows.device)

    @cached_property
    def places(self) -> Tensor:
        """The inverse of `order`."""
        return self.order.flatten().argsort()

    def __post_init__(self) -> None:
        _ = self.places  # Made now, so that no recording or `vmap` has a hand in them.

    def colour(self, noise: Tensor) -> Tensor:
        core = noise.unflatten(-1, self.variances.shape) * self.variances.sqrt()
        return (self.rows @ core @ self.columns.T).flatten(-2)[..., self.places]

    def whiten(self, gradient: Tensor) -> Tensor:
        core = self.rows.T @ gradient[..., self.order] @ self.columns
        return (core * self.variances.sqrt()).flatten(-2)

    @property
    def marginals(self) -> Tensor:
        return (self.rows.square() @ self.variances @ self.columns.square().T).flatten()[
            self.places
        ]

    def _log_det(self) -> Tensor:
        rows, columns = _log_det(self.rows), _log_det(self.columns)
        return rows * len(self.columns) + columns * len(self.rows) + self.variances.log().sum() / 2

    def through(
        self, index: Tensor, mean: Tensor, spread: Tensor | None, *, covariance: bool
    ) -> Tensor:
        outputs, inputs, variances = self.oriented(index)
        squares = (mean @ inputs).square()
        if spread is not None and spread.dim() > mean.dim():
            squares = squares + ((spread @ inputs) * inputs).sum(-2)
        elif spread is not None:
            squares = squares + spread @ inputs.square()
        spectrum = dense(squares, variances)
        if covariance:
            return sandwich(outputs, spectrum)
        return dense(spectrum, outputs.square())

    def onto(self, index: Tensor, mean: Tensor, matrix: Tensor) -> Tensor:
        outputs, inputs, variances = self.oriented(index)
        return sandwich(matrix @ outputs, dense((mean @ inputs).square(), variances))

    def oriented(self, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For a layer's matrix: the bases of its outputs and of its inputs, and the variances."""
        places = self.places[index]
        row, column = places // len(self.columns), places % len(self.columns)
        sides = [
            (row, column, self.rows, self.columns, self.variances),
            (column, row, self.columns, self.rows, self.variances.T),
        ]
        for down, across, outputs, inputs, variances in sides:
            if (down == down[:, :1]).all() and (across == across[:1]).all():
                return outputs[down[:, 0]], inputs[across[0]], variances
        raise self.refuse()


def _log_det(matrix: Tensor) -> Tensor:
    return torch.linalg.slogdet(matrix.double())[1].to(matrix)


def matrix_order(shapes: Shapes, rows: int, transposed: bool) -> Tensor:
    """The places of a weight, and of any bias after it, as a matrix with a row for each output."""
    weight, *bias = torch.arange(sum(s.numel() for s in shapes.values())).split(
        [shape.numel() for shape in shapes.values()]
    )
    matrix = weight.reshape(-1, rows).T if transposed else weight.reshape(rows, -1)
    return torch.cat([matrix, *(each[:, None] for each in bias)], 1)


def dense(x: Tensor, matrix: Tensor, offset: Tensor | None = None) -> Tensor:
    """A linear layer in one operator, for any `offset` that broadcasts."""
    if x.dim() == 2:
        return torch.mm(x, matrix.T) if offset is None else torch.addmm(offset, x, matrix.T)
    if offset is None or offset.dim() == 1:
        return torch.nn.functional.linear(x, matrix, offset)
    return torch.nn.functional.linear(x, matrix) + offset


def sandwich(matrix: Tensor, diagonal: Tensor, extra: Tensor | None = None) -> Tensor:
    """`matrix · diag(diagonal) · matrixᵀ + diag(extra)`, for any leading axes."""
    size = matrix.shape[-2]
    if size > FEW_UNITS or matrix.dim() > 2:
        product = (matrix * diagonal[..., None, :]) @ matrix.mT
        return product if extra is None else product + extra.diag_embed()
    outer = (matrix[:, None] * matrix).flatten(0, 1)  # A constant, which leaves one product.
    if extra is not None:
        eye = torch.eye(size, dtype=matrix.dtype, device=matrix.device)
        extra = dense(extra, eye.diag_embed().flatten(0, 1))
    return dense(diagonal, outer, extra).unflatten(-1, (size, size))
