"""A normalising flow over a Gaussian or generalized gamma base."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ..distributions import GeneralizedGamma, TruncatedGeneralizedGamma
from ..model.description import Description
from ..runtime import require_count, require_positive
from .couplings import Coupling, halves
from .flat import FlatGuide

BASES = {
    "gaussian": None,
    "generalized_gamma": GeneralizedGamma,
    "truncated_generalized_gamma": TruncatedGeneralizedGamma,
}


class Flow(FlatGuide):
    """Coupling layers over independent base coordinates (Wei and Lau, 2023).

    Once a model's singularities are resolved, the best mean-field guide has truncated generalized
    gamma factors; the flow stands in for the unknown resolution map. The gamma bases start at
    λ = k = 1, with β the number of rows for the first coordinate and half the dimension for the
    rest, and are truncated at 1.

    Args:
        model: The model to fit.
        base: `"gaussian"`, `"generalized_gamma"` or `"truncated_generalized_gamma"`.
        couplings: The number of layers. With none, the coordinates stay independent.
        width: The hidden units of each layer's network.
        transform: `"affine"`, or `"spline"` for a rational-quadratic spline before each affine map.
        learn_base: Whether λ, k and β are learned. By default only where there is no coupling.
        init_scale: Each weight's standard deviation at the start.
        anchored: Whether the flow starts as a mean-field guide at the model's starting values: the
            base is standardised, each layer starts as the identity, and an elementwise affine map
            comes last. The paper's flows are not anchored.
    """

    particles = 10
    patience = 3000
    base_parameters: Tensor
    base_moments: Tensor

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        base: str = "gaussian",
        couplings: int = 8,
        width: int = 64,
        transform: str = "affine",
        learn_base: bool | None = None,
        init_scale: float = 0.05,
        anchored: bool = True,
    ) -> None:
        super().__init__(model)
        if base not in BASES:
            raise ValueError(f"base must be one of {list(BASES)}, not {base!r}")
        if transform not in ("affine", "spline"):
            raise ValueError(f"transform must be 'affine' or 'spline', not {transform!r}")
        require_positive("init_scale", init_scale)
        self.base, self.transform, self.init_scale = base, transform, init_scale
        self.couplings = require_count("couplings", couplings, minimum=0)
        self.width, self.anchored = require_count("width", width), anchored
        self.learn_base = not couplings if learn_base is None else learn_base

    @classmethod
    def published(
        cls, model: Callable[..., Any], *, base: str, pairs: int = 2, width: int = 16
    ) -> "Flow":
        """The paper's configuration: 2 or 4 pairs of layers of width 4 or 16, on a frozen base.

        It was fitted by 5,000 full-batch steps of Adam at 1e-3, with 10 particles.
        """
        return cls(model, base=base, couplings=2 * pairs, width=width, anchored=False)

    @property
    def lr(self) -> float | None:
        # Adam moves every input's weight alike, so a wide input moves a hidden unit further.
        return 3e-3 * min(1.0, (50 / len(self.loc)) ** 0.5) if len(self.layers) else None

    def setup(self, description: Description) -> None:
        super().setup(description)
        size = len(self.loc)
        logs = torch.zeros(3, size).to(self.loc)
        logs[2], logs[2, 0] = math.log(size / 2), math.log(description.rows.count)
        if self.learn_base and self.base != "gaussian":
            self.base_parameters = nn.Parameter(logs)
        else:
            self.register_buffer("base_parameters", logs)
        with torch.no_grad():
            base = self.base_distribution()
            self.register_buffer("base_moments", torch.stack([base.mean, base.stddev]))
        ends = list(accumulate(shape.numel() for shape in self.shapes.values()))[:-1]
        boundary = min(ends, key=lambda end: abs(2 * end - size), default=size // 2)
        self.layers = nn.ModuleList(
            Coupling(moved, self.width, spline=self.transform == "spline", identity=self.anchored)
            for moved in (halves(size, self.couplings, boundary) if size > 1 else [])
        ).to(self.loc)
        self.log_scale = nn.Parameter(torch.full_like(self.loc, math.log(self.init_scale)))
        if not self.anchored:
            self.loc.requires_grad_(False)
            self.log_scale.requires_grad_(False)

    def base_distribution(self) -> Any:
        """The distribution of each base coordinate."""
        family = BASES[self.base]
        if family is None:
            return dist.Normal(torch.zeros_like(self.loc), 1.0)
        return family(*self.base_parameters.exp())

    def draw(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        base = self.base_distribution()
        x = self.sample_auxiliary("base", base.to_event(1))
        log_det = x.new_zeros(x.shape[:-1])
        if self.anchored:
            mean, spread = (base.mean, base.stddev) if self.learn_base else self.base_moments
            x, log_det = (x - mean) / spread, log_det - spread.log().sum()
        for layer in self.layers:
            x, change = layer(x)
            log_det = log_det + change
        if self.anchored:
            x, log_det = self.loc + self.log_scale.exp() * x, log_det + self.log_scale.sum()
        return self.emit_flat(x, -log_det)
