"""The generalised Gauss-Newton matrix, added up over rows in one of three structures."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...capacity import gigabytes
from ...posterior.gaussian.jacobians import Jacobian, Layer
from ...posterior.single_pass.blocks import Block, Diagonal, Full, Kronecker, Shapes, matrix_order
from ...posterior.single_pass.moments import widened

MAX_SIDE = 10_000
"""The largest matrix that is decomposed, which takes minutes."""


class Spectrum(NamedTuple):
    """A block's curvature, in units of the prior's standard deviations."""

    values: Tensor
    block: Callable[[Tensor], Block]
    """The covariance that has these variances along the eigenvectors."""


class Curvature(ABC):
    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        self.size = sum(shape.numel() for shape in shapes.values())

    @property
    def memory(self) -> int:
        """Roughly the bytes of a fit: here the weights' copies, the spectrum and the variances."""
        return 64 * self.size

    @abstractmethod
    def add(self, jacobian: Jacobian, weight: float) -> None: ...

    @abstractmethod
    def spectrum(self, scales: Mapping[str, Tensor]) -> Spectrum:
        """`scales` are the prior's flat standard deviations."""


class DiagonalCurvature(Curvature):
    """Of one site."""

    total: Any = 0.0

    def add(self, jacobian: Jacobian, weight: float) -> None:
        (site,) = self.shapes
        layer = jacobian.layer_of(site)
        if layer is not None and jacobian.factors[layer][0].shape[1] == 1:
            inputs, gradients = jacobian.factors[layer]
            squares = gradients.square().sum((1, 2)).T @ inputs[:, 0, layer.columns(site)].square()
            self.total += weight * widened(layer.to_flat(site, squares))
        elif layer is not None or site in jacobian.direct:
            self.total += weight * widened(jacobian.flat(site)).square().sum((0, 1))

    def spectrum(self, scales: Mapping[str, Tensor]) -> Spectrum:
        (scale,) = (scales[site] for site in self.shapes)
        squares = scale.double().square()
        return Spectrum(
            self.total * squares, lambda v: Diagonal(self.shapes, (v * squares).to(scale))
        )


class KroneckerCurvature(Curvature):
    """Of one layer: the mean of `a aᵀ` over rows and positions, times the sum of `g gᵀ`.

    This is KFAC (Martens and Grosse, 2015; Grosse and Martens, 2016), with the bias as an input.
    Tokens that the outputs do not read, such as padding or all but a class token, would dilute the
    mean, so they do not count.
    """

    inputs: Any = 0.0
    outputs: Any = 0.0
    count = 0

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer.shapes)
        self.layer = layer

    @property
    def memory(self) -> int:
        return super().memory + 12 * (self.layer.inputs**2 + self.layer.outputs**2)

    def add(self, jacobian: Jacobian, weight: float) -> None:
        layer = jacobian.layer_of(next(iter(self.shapes)))
        if layer is None or layer.shapes != self.shapes:
            raise ValueError(f"rows use {list(self.shapes)} differently; use structure='diagonal'")
        inputs, gradients = jacobian.factors[layer]
        if layer.has_tokens:
            inputs = inputs[gradients.any(-1).any(1)]
        inputs, gradients = (widened(each.flatten(0, -2)) for each in (inputs, gradients))
        self.inputs += (inputs.T @ inputs).double()
        self.outputs += (gradients.T @ gradients).double() * weight
        self.count += len(inputs)

    def spectrum(self, scales: Mapping[str, Tensor]) -> Spectrum:
        layer = self.layer
        matrix = torch.cat([layer.to_matrix(site, scales[site]) for site in self.shapes], 1)
        if not torch.allclose(matrix, matrix[:1]):
            raise ValueError(
                f"the prior of {list(self.shapes)} differs between the layer's outputs, which a "
                "Kronecker structure cannot hold; choose another, or give a prior_precision"
            )
        scale = matrix[0].double()
        across, columns = _eigen(self.inputs / max(self.count, 1) * scale * scale[:, None])
        down, rows = _eigen(self.outputs)
        bases = rows.to(matrix), (scale[:, None] * columns).to(matrix)
        return Spectrum(
            down[:, None] * across,
            lambda variances: Kronecker(
                self.shapes, *bases, variances.to(matrix), layer.transposed
            ),
        )


class FullCurvature(Curvature):
    total: Any = None

    @property
    def memory(self) -> int:
        return 40 * self.size**2  # The matrix and four more for its decomposition, in float64.

    def add(self, jacobian: Jacobian, weight: float) -> None:
        if self.total is None:
            self.total = jacobian.values.new_zeros(self.size, self.size, dtype=torch.float64)
        layer = jacobian.layer_of(next(iter(self.shapes)))
        if layer is not None and layer.positions == 1 and list(layer.shapes) == list(self.shapes):
            self._add_one_layer(layer, *jacobian.factors[layer], weight)
            return
        flat = torch.cat([jacobian.flat(site) for site in self.shapes], -1).flatten(0, 1).double()
        self.total.addmm_(flat.T, flat, alpha=weight)

    def _add_one_layer(
        self, layer: Layer, inputs: Tensor, gradients: Tensor, weight: float
    ) -> None:
        """Summing over a row's outputs first divides the work by their number."""
        inputs, gradients = inputs[:, 0].double(), gradients[:, :, 0].double()
        between = gradients.mT @ gradients * weight
        order = matrix_order(self.shapes, layer.outputs, layer.transposed).to(inputs.device)
        for unit, places in enumerate(order):
            products = (between[:, unit, :, None] * inputs[:, None]).flatten(1)
            self.total[places[:, None], order.flatten()] += inputs.T @ products

    def spectrum(self, scales: Mapping[str, Tensor]) -> Spectrum:
        scale = torch.cat([scales[site] for site in self.shapes])
        values, vectors = _eigen(self.total * scale * scale[:, None])
        return Spectrum(
            values, lambda v: Full(self.shapes, (scale[:, None] * vectors * v.sqrt()).to(scale))
        )


def _eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(matrix)
    return values.relu(), vectors


def curvatures(
    structure: str, shapes: Shapes, used: list[str], layers: list[Layer]
) -> list[Curvature]:
    """Blocks that cover `shapes`. Whatever does not fit the structure is diagonal."""
    found: list[Curvature] = []
    if structure == "full":
        found.append(FullCurvature({site: shapes[site] for site in used}))
        if found[0].size > MAX_SIDE:
            raise ValueError(
                f"a full covariance over {found[0].size:,} weights is too large: the limit is "
                f"{MAX_SIDE:,}, and it would need about {gigabytes(found[0].memory)}; use "
                "structure='kronecker', or a smaller subset such as 'last_layer'"
            )
    elif structure == "kronecker":
        found += [KroneckerCurvature(x) for x in layers if max(x.inputs, x.outputs) <= MAX_SIDE]
    covered = {site for each in found for site in each.shapes}
    return found + [DiagonalCurvature({n: s}) for n, s in shapes.items() if n not in covered]
