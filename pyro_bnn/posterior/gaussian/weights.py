"""A Gaussian over a model's latent sites, in unconstrained space."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from pyro.distributions.util import sum_rightmost
from pyro.infer.autoguide import AutoNormal
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints

from ...capacity import require_memory
from ...guides import MeanField
from ..single_pass.blocks import Block, Correlated, Diagonal
from ..single_pass.moments import Moments

# Up to this many uncertain values, each gets a probe of its own, which leaves no noise.
_EXACT_PROBES = 64


@dataclass(frozen=True)
class GaussianWeights:
    loc: dict[str, Tensor]
    blocks: tuple[Block, ...]
    """Each site is in one of them."""
    supports: dict[str, Any] = field(default_factory=dict)
    """Those of the sites that are not real-valued."""
    linearise: bool = False
    """Whether the Gaussian stands for the network linearised at `loc`, as Laplace's does."""

    @classmethod
    def of_guide(cls, guide: Any, without: list[str]) -> "GaussianWeights | None":
        """The weights of a mean-field guide, but for some sites; None for another family."""
        if isinstance(guide, MeanField):
            supports = {name: site.support for name, site in guide.sites.items()}
            found = {name: (guide.loc(name), guide.scale(name)) for name in supports}
        elif isinstance(guide, AutoNormal):
            sites = guide.prototype_trace.iter_stochastic_nodes()
            supports = {name: site["fn"].support for name, site in sites}
            found = {name: guide._get_loc_and_scale(name) for name in supports}
        else:
            return None
        found = {name: pair for name, pair in found.items() if name not in without}
        loc = {name: mean.detach().clone() for name, (mean, _) in found.items()}
        variances = {name: scale.detach().square() for name, (_, scale) in found.items()}
        return cls(loc, diagonal_blocks(variances), supports)

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)

    @property
    def has_exact_probes(self) -> bool:
        return self.size <= _EXACT_PROBES

    def transform(self, name: str) -> Transform:
        """From unconstrained space to the site's values."""
        return biject_to(self.supports.get(name, constraints.real))

    def draw(self, noise: Callable[[int, Block], Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
        """Each site's value, and its share of the log determinant of the map from the noise."""
        drawn = {}
        for index, block in enumerate(self.blocks):
            for name, offset in block.split(block.colour(noise(index, block))).items():
                free, transform = self.loc[name] + offset, self.transform(name)
                value = transform(free)
                log_det = block.log_det / len(block.shapes)
                if name in self.supports:
                    terms = transform.log_abs_det_jacobian(free, value)
                    log_det = log_det + sum_rightmost(terms, terms.dim())
                drawn[name] = value, log_det
        return drawn

    def covariance(self, sites: list[str]) -> Tensor:
        for name in sites:
            if name not in self.loc:
                raise ValueError(
                    f"{name!r} has no variance; the sites that do are {list(self.loc)}"
                )
        sizes, like = [self.loc[name].numel() for name in sites], self.loc[sites[0]]
        widest = max(block.size for block in self.blocks if block.shapes.keys() & set(sites))
        require_memory(
            f"the dense covariance of {sum(sizes):,} weights",
            (3 * sum(sizes) + 4 * widest) * sum(sizes) * like.element_size(),
            like.device,
            "name fewer sites, or use sample",
        )
        basis = torch.eye(sum(sizes), dtype=like.dtype, device=like.device)
        picks = dict(zip(sites, basis.split(sizes, 1), strict=True))
        total = torch.zeros_like(basis)
        for block in self.blocks:
            if picks.keys() & block.shapes.keys():
                parts = [
                    picks.get(name, basis.new_zeros(()).expand(len(basis), shape.numel()))
                    for name, shape in block.shapes.items()
                ]
                white = block.whiten(torch.cat(parts, 1))
                total += white @ white.T
        return total

    def moments(self, probes: int, *, exact: bool) -> dict[str, Moments]:
        """The inputs of a single pass, with at least so many probes, the same on every call."""
        changes = self._probes(probes, exact) if probes else {}
        found = {}
        for block in self.blocks:
            variances = block.split(block.marginals)
            places: Mapping[str, Any] = {}
            if isinstance(block, Correlated):
                index = block.split(torch.arange(block.size, device=block.marginals.device))
                places = {name: (block, each) for name, each in index.items()}
            for name, variance in variances.items():
                found[name] = Moments(
                    self.loc[name], variance, probes=changes.get(name), place=places.get(name)
                )
        return found

    def _probes(self, count: int, exact: bool) -> dict[str, Tensor]:
        sizes = [block.size for block in self.blocks]
        noise = torch.eye(self.size) * self.size**0.5 if exact else random_signs(count, self.size)
        changes: dict[str, Tensor] = {}
        for block, part in zip(self.blocks, noise.split(sizes, 1), strict=True):
            changes |= block.split(block.colour(part.to(self.loc[next(iter(block.shapes))])))
        return changes


def diagonal_blocks(variances: Mapping[str, Tensor]) -> tuple[Block, ...]:
    return tuple(Diagonal({name: v.shape}, v.flatten()) for name, v in variances.items())


def random_signs(*shape: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(2, shape, generator=generator, dtype=torch.int8, device="cpu")
    return bits * 2.0 - 1
