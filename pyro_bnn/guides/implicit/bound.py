"""An upper bound on the implicit guide's log density, by importance sampling of its noise.

`q(w) = ∫ q(w | z) p(z) dz`. The mean of `q(w | z) p(z) / r(z | w)`, over the z that made w and
fresh draws of r, has a log whose expectation is at least `log q(w)` (Sobolev and Vetrov, 2019).
That holds for any r that depends on w alone, and is tight if r is near `q(z | w)`.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .trunk import Trunk

DRAWS = 128
_CANDIDATES = 64
_STEPS = 8
_STRIDES = (1.0, 0.5, 0.2, 0.05, 0.01, 0.0)
_WIDTHS = (1.0, 1.0, 1.0, 2.0)


@dataclass(frozen=True)
class Evidence:
    """`log q(w | z)` as a function of z, less its value at the z that made w, in float64."""

    trunk: Trunk
    gram: Tensor
    own: Tensor
    """The features that made w."""
    pull: Tensor
    """The heads' adjoint of the whitened noise in w."""

    def log_joint(self, z: Tensor) -> Tensor:
        change = self.trunk(z)[0] - self.own
        return change @ self.pull - ((change @ self.gram * change).sum(-1) + z.square().sum(-1)) / 2

    def newton(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The Gauss-Newton step from `z`, and the Cholesky factor of its precision."""
        features, jacobian = self.trunk.with_jacobian(z)
        slope = (jacobian @ (self.pull - (features - self.own) @ self.gram)[..., None])[..., 0] - z
        tril = torch.linalg.cholesky(precision(jacobian, self.gram))
        return torch.cholesky_solve(slope[..., None], tril)[..., 0], tril


def precision(jacobian: Tensor, gram: Tensor) -> Tensor:
    """Of z given w, where the generator is linear."""
    identity = torch.eye(jacobian.shape[-2], dtype=gram.dtype, device=gram.device)
    return identity + jacobian @ gram @ jacobian.mT


def log_ratio_bound(evidence: Evidence, z: Tensor) -> Tensor:
    """A bound on `log q(w) - log q(w | z)`.

    r mixes the prior with normals around a few maxima of `q(z | w)`. Their search starts at
    random, so it knows nothing of `z`: `evidence` differs between the z of one w by a constant.
    """
    size = len(z)
    starts = max(1, min(4, 64 // size))
    candidates = torch.randn(starts, _CANDIDATES, size, dtype=z.dtype, device=z.device)
    centres = _best(evidence, candidates)
    for _ in range(_STEPS):
        step = evidence.newton(centres)[0]
        centres = _best(
            evidence, centres[:, None] + z.new_tensor(_STRIDES)[:, None] * step[:, None]
        )
    trils = evidence.newton(centres)[1]
    identity = torch.eye(size, dtype=z.dtype, device=z.device)
    widths = z.new_tensor(_WIDTHS)
    # Each part of the mixture: every centre at every width, and then the prior.
    trils = torch.cat([(trils[:, None] / widths[:, None, None]).flatten(0, 1), identity[None]])
    centres = torch.cat([centres.repeat_interleave(len(widths), 0), torch.zeros_like(z)[None]])
    noise = torch.randn(len(centres), size, DRAWS, dtype=z.dtype, device=z.device)
    fresh = centres[:, None] + torch.linalg.solve_triangular(trils.mT, noise, upper=True).mT
    chosen = torch.randint(len(centres), (1, DRAWS, 1), device=z.device)
    points = torch.cat([z[None], fresh.take_along_dim(chosen, 0)[0]])
    distances = ((points - centres[:, None]) @ trils).square().sum(-1)
    parts = trils.diagonal(0, -2, -1).log().sum(-1, keepdim=True) - distances / 2
    log_r = parts.logsumexp(0) - math.log(len(centres))
    return (evidence.log_joint(points) - log_r).logsumexp(0) - math.log(len(points))


def _best(evidence: Evidence, points: Tensor) -> Tensor:
    index = evidence.log_joint(points).argmax(1)
    return points.take_along_dim(index[:, None, None], 1)[:, 0]
