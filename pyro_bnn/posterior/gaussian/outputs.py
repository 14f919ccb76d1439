"""A block of rows' Gaussian outputs, and cheap draws of the site that follows from them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import pyro.distributions as dist
import torch
from torch import Tensor

from ...distributions.tools import unwrap
from ...model.dataset import Dataset
from ...model.description import BLOCK_ELEMENTS, Description
from ...model.parameters import Parameters
from ...model.sites import Message
from ...runtime import derive_seed, isolated
from ..evaluation import Read
from ..new_rows import Rows
from ..outputs import distribution_of
from ..single_pass.moments import Moments, scaled, widened
from ..vectorise import Tensors, map_draws
from . import probit
from .head import Head

Integrated = Literal[None, "elements", "rows"]
"""Whether an output with a closed form is integrated out, for each element or jointly in a row."""
# A joint density takes a Cholesky factor for each row and draw. Where all that is drawn is the
# noise's scale, a few of its quantiles are as good.
_FEW_JOINT = 4
_STRATA = 32


@dataclass
class Outputs:
    head: Head
    parts: list[Any]
    """Each root's mean, variance, axis of units and covariance."""
    fixed: list[Tensor]
    summary: Tensors

    @cached_property
    def roots(self) -> list[Moments]:
        return [Moments(*part) for part in self.parts]

    def scaled(self, factor: float) -> "Outputs":
        roots = scale_roots(self.head, self.roots, factor)
        return Outputs(self.head, list(map(parts_of, roots)), self.fixed, {})

    def message(self, drawn: dict[str, Tensor], integrated: Integrated = None) -> Message:
        """The site, where the roots in `drawn` have those values and the others their means."""
        values = [drawn.get(str(index), root.mean) for index, root in enumerate(self.roots)]
        index = self.closed_form if integrated else None
        if index is not None and index == self.head.logits:
            values[index] = probit.logits(self.roots[index], self.head.binary)
        msg = self.head.message(values, self.fixed)
        if index is None or index == self.head.logits:
            return msg
        return _with_loc_integrated(msg, self.roots[index], integrated == "rows")

    @property
    def closed_form(self) -> int | None:
        """The root that need not be drawn to score a target."""
        return self.head.loc if self.head.logits is None else self.head.logits


def parts_of(root: Moments) -> list[Any]:
    return [root.mean, root.variance, root.units, root.covariance]


def scale_roots(head: Head, roots: list[Moments], factor: float) -> list[Moments]:
    """Calibration scales the network's outputs, and leaves a noise scale of its own alone."""
    pairs = zip(head.roots, roots, strict=True)
    return [scaled(root, factor) if node.reads_data else root for node, root in pairs]


def _with_loc_integrated(msg: Message, loc: Moments, jointly: bool) -> Message:
    normal, mask = distribution_of(msg), unwrap(msg["fn"], msg["mask"])[1]
    if not jointly or loc.covariance is None or loc.units is None or loc.mean.shape[loc.units] == 1:
        marginal = dist.Normal(normal.loc, (normal.scale.square() + loc.variance).sqrt())
        return msg | {"fn": marginal, "mask": mask}
    # Each element given those before it, so that a row's terms add up to its joint density.
    axis, value = loc.units, msg["value"]
    seen = torch.ones_like(value, dtype=torch.bool) & (True if mask is None else mask)
    seen, noise = seen.movedim(axis, -1), normal.scale.square().movedim(axis, -1).double()
    covariance = loc.covariance * (seen[..., :, None] & seen[..., None, :]) + noise.diag_embed()
    factor = torch.linalg.cholesky_ex(covariance)[0]
    errors = (value - normal.loc).movedim(axis, -1).where(seen, 0).double()
    white = torch.linalg.solve_triangular(factor, errors[..., None], upper=False)[..., 0]
    scale = factor.diagonal(0, -2, -1)
    centre = normal.loc + (errors - scale * white).movedim(-1, axis).to(value)
    return msg | {"fn": dist.Normal(centre, scale.movedim(-1, axis).to(value)), "mask": mask}


@dataclass(frozen=True)
class OutputDraws:
    """Stands in for an `Evaluation`. All rows get the same noise, so none depends on the others."""

    outputs: Callable[[int], list[Outputs]]
    """Those of each block of rows, where a row may take so many elements."""
    rows: Callable[[], Rows]
    description: Description
    site: str
    draws: int
    seed: int
    integrated: Integrated = None
    copies: int = 1

    @property
    def dataset(self) -> Dataset:
        return self.rows().dataset

    @property
    def parameters(self) -> Parameters:
        return self.rows().parameters

    @property
    def count(self) -> int:
        outputs = self.outputs(0)[0]
        sizes = [outputs.roots[index].mean.numel() for index in self._drawn(outputs)]
        if sizes == [1] and self._joint_width(outputs) > _FEW_JOINT:
            return min(self.draws, _STRATA)
        return self.draws if sizes else 1

    def with_copies(self, copies: int) -> "OutputDraws":
        return replace(self, copies=copies)

    def blocks(self, read: Read, row_cost: int = 0) -> Iterator[Iterator[Tensors]]:
        site, axis = self.description.sites[self.site], self._axis
        elements = site.typical.numel() // (1 if axis is None else site.typical.shape[axis])
        for index, outputs in enumerate(self.outputs(max(row_cost, elements * self.copies))):
            yield self._over_draws(read, outputs, index)

    @property
    def _axis(self) -> int | None:
        return self.description.rows.site_axes.get(self.site)

    def _drawn(self, outputs: Outputs) -> list[int]:
        closed = outputs.closed_form if self.integrated else None
        return [index for index in range(len(outputs.roots)) if index != closed]

    def _joint_width(self, outputs: Outputs) -> int:
        """The side of the covariances that each draw factorises."""
        if self.integrated != "rows" or outputs.head.loc is None:
            return 1
        covariance = outputs.roots[outputs.head.loc].covariance
        return 1 if covariance is None else covariance.shape[-1]

    def _over_draws(self, read: Read, outputs: Outputs, block: int) -> Iterator[Tensors]:
        shape, count = outputs.head.shape, self.count
        rows = None if self._axis is None else (self._axis, shape[self._axis])
        samplers = {
            str(index): _sampler(outputs.roots[index], rows, count, derive_seed(self.seed, index))
            for index in self._drawn(outputs)
        }
        copies = max(self.copies, self._joint_width(outputs))
        largest = max([shape.numel() * copies, *(r.mean.numel() for r in outputs.roots)])
        size = max(1, BLOCK_ELEMENTS // largest)

        def one(drawn: Tensors) -> Tensors:
            return read({self.site: outputs.message(drawn, self.integrated)})

        for start in range(0, count, size):
            chosen = range(start, min(start + size, count))
            drawn = {name: sampler(chosen) for name, sampler in samplers.items()}
            with isolated(derive_seed(self.seed, 1, block, start)):
                results = map_draws(one, drawn, len(chosen))
            yield results


def _sampler(
    root: Moments, rows: tuple[int, int] | None, count: int, seed: int
) -> Callable[[range], Tensor]:
    shape = list(root.mean.shape)
    if rows is not None:
        axes = [axis for axis in (rows[0], *range(len(shape))) if shape[axis:][:1] == [rows[1]]]
        shape = [1 if axis in axes[:1] else size for axis, size in enumerate(shape)]
    noise = _stratified(count, shape, seed) or partial(_independent, shape, seed)
    if root.covariance is None or root.units is None:
        scale = root.variance.sqrt()
        return lambda chosen: root.mean + scale * noise(chosen).to(scale)
    # The symmetric root exists for a singular covariance, and is continuous in it.
    values, vectors = torch.linalg.eigh(widened(root.covariance).nan_to_num())
    factor, axis = (vectors * values.relu().sqrt()[..., None, :]) @ vectors.mT, root.units

    def draw(chosen: range) -> Tensor:
        white = noise(chosen).to(factor).movedim(axis, -1).movedim(0, -1)
        return root.mean + (factor @ white).movedim(-1, 0).movedim(-1, axis).to(root.mean)

    return draw


def _stratified(count: int, shape: list[int], seed: int) -> Callable[[range], Tensor] | None:
    """A Latin hypercube of normal quantiles with unit variance, if it is small enough to hold."""
    if count * math.prod(shape) > BLOCK_ELEMENTS:
        return None
    levels = torch.special.ndtri((torch.arange(count, dtype=torch.float64) + 0.5) / count)
    levels = levels / levels.square().mean().sqrt().clamp_min(1e-9)
    keys = torch.rand(count, *shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    noise = levels.cpu()[keys.argsort(0)]
    return lambda chosen: noise[chosen.start : chosen.stop]


def _independent(shape: list[int], seed: int, chosen: range) -> Tensor:
    generators = (torch.Generator().manual_seed(derive_seed(seed, index)) for index in chosen)
    return torch.stack([torch.randn(shape, generator=each, device="cpu") for each in generators])
