"""One normal distribution over all weights."""

import math
from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ..model.description import Description
from ..runtime import require_positive
from .flat import FlatGuide

MAX_SIZE = 10_000


class FullCovariance(FlatGuide):
    """A multivariate normal distribution over the unconstrained latent values.

    Its gradient leaves out the score term (Roeder et al., 2017), so the noise vanishes as the
    guide nears the posterior; with a parameter for each pair of weights, that noise would
    otherwise cost many nats.

    Args:
        model: The model to fit.
        init_scale: Each weight's standard deviation at the start.
    """

    particles = 4

    def __init__(self, model: Callable[..., Any], *, init_scale: float = 0.05) -> None:
        super().__init__(model)
        require_positive("init_scale", init_scale)
        self.init_scale = init_scale

    def setup(self, description: Description) -> None:
        super().setup(description)
        size = len(self.loc)
        if size > MAX_SIZE:
            raise ValueError(f"a full covariance takes up to {MAX_SIZE:,} values, not {size:,}")
        self.log_scale = nn.Parameter(torch.full_like(self.loc, math.log(self.init_scale)))
        self.mixing = nn.Parameter(self.loc.new_zeros(size, size))
        # Adam moves each entry equally far, so they start shrunk, to move a row as one. Where they
        # hold only noise, the fit shrinks them further.
        self.log_gain = nn.Parameter(self.loc.new_full((), -math.log(size) / 2))

    @property
    def lr(self) -> float:
        return 0.02

    def draw(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        scale = self.log_scale.exp()
        noise = self.sample_auxiliary(
            "noise", dist.Normal(torch.zeros_like(scale), 1.0).to_event(1)
        )
        lower = self.mixing.tril(-1) * self.log_gain.exp()
        flat = self.loc + scale * (noise + noise @ lower.T)
        log_density = -self.log_scale.detach().sum()
        if flat.requires_grad:
            score = torch.linalg.solve_triangular(
                lower.detach(), noise[None], upper=False, left=False, unitriangular=True
            )[0]
            log_density = log_density - (score / scale.detach() * (flat - flat.detach())).sum(-1)
        return self.emit_flat(flat, log_density)
