"""A neural sampler with the linearised entropy."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import biject_to

from ...distributions.tools import is_real, unwrap
from ...model.description import Description
from ...model.sites import Message, run
from ...runtime import require_count
from ..factorised import Factorised
from . import information
from .bound import Evidence, log_ratio_bound, precision
from .heads import MAX_DENSE, DenseHead, MatrixHead
from .trunk import Trunk

LARGE = 2**17
"""The latent values beyond which one draw a step can train only a few dimensions of noise."""
MAX_TEMPERED = 32
"""The latent values up to which the fit starts from the prior, to find more than one mode."""
MAX_EXACT = 256
"""The noise dimensions beyond which the log determinant is estimated."""
ESTIMATORS = {"probe": information.by_probe, "smallest": information.by_smallest}
_NO_DENSITY = (
    "an implicit guide has no density: it can only be sampled. free_energy() bounds the part "
    "that it needs, and guides.Flow has one"
)


class Implicit(Factorised):
    """`w = g(z) + s ε`, for a neural network g of normal noise z (Uppal et al., 2023).

    g is a trunk that all sites share, which is what correlates layers, with a head for each site:
    dense, or for a large tensor a matrix layer. s is learned for each weight, so mean-field is a
    special case. Training linearises g to get the entropy, which is no bound; the posterior's
    `free_energy()` is a true one.

    Args:
        model: The model to fit.
        latent: The dimension of z. By default the model's, and at most 64; 16 for a large network.
        width: The units in each of the trunk's blocks.
        log_det: `"exact"`; `"probe"`, an unbiased matrix-free estimate; or `"smallest"`, the
            matrix-free bound from the smallest singular value. By default exact up to 256
            dimensions of z, and probed beyond.
        options: As for `MeanField`; `init_scale` is s at the start.
    """

    trains_on_bound = False

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        latent: int | None = None,
        width: int = 32,
        log_det: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        if log_det not in (None, "exact", *ESTIMATORS):
            raise ValueError(f"log_det must be one of {['exact', *ESTIMATORS]}, not {log_det!r}")
        self.latent = 0 if latent is None else require_count("latent", latent)
        self.is_placed = bool(self.init_loc)
        self.width, self.log_det = require_count("width", width), log_det

    def setup(self, description: Description) -> None:
        super().setup(description)
        locs = [self.loc(name) for name in self.sites]
        sizes = [loc.numel() for loc in locs]
        size, large = sum(sizes), sum(sizes) > LARGE
        self.latent = latent = min(self.latent or (16 if large else 64), size)
        self.log_det = self.log_det or ("exact" if latent <= MAX_EXACT else "probe")
        self.trunk = Trunk(latent, self.width).to(locs[0])
        dense = [each if each * latent <= MAX_DENSE else 0 for each in sizes]
        # No direction starts without noise.
        mixing = nn.init.orthogonal_(torch.empty(sum(dense), latent))
        mixings = nn.functional.normalize(mixing).split(dense)
        spreads, unit = self._spreads(description), 0.1 if large else 1.0
        self.heads: Any = nn.ModuleList(
            DenseHead(own, spreads[name], unit) if len(own) else MatrixHead(loc.shape, latent, unit)
            for name, loc, own in zip(self.sites, locs, mixings, strict=True)
        ).to(locs[0])
        work = description.rows.count * size + latent**3 // 4
        self.particles = min(64, max(1, 200_000 // work))
        self.scoring_work = 50_000 * latent
        self.tempering = 3000 if size <= MAX_TEMPERED and not self.is_placed else 0

    def _spreads(self, description: Description) -> dict[str, Tensor]:
        """Where dense heads start: wide enough that the data tell which shifts cancel."""
        with torch.no_grad(), pyro.poutine.block():
            sites = run(description.model, description.sample, description.typical)
        spreads = {}
        for name in self.sites:
            prior, scale = unwrap(sites[name]["fn"])[0], self.scale(name).detach()
            has_scale = is_real(prior.support) and hasattr(prior, "scale")
            spreads[name] = scale.clamp(min=float(prior.scale.min()) / 10) if has_scale else scale
        return spreads

    @property
    def lr(self) -> float | None:
        return 5e-3 if sum(parameter.numel() for parameter in self.parameters()) < 40_000 else None

    def log_prob(self, values: Mapping[str, Tensor]) -> NoReturn:
        """There is no density to give, so this says so."""
        raise NotImplementedError(_NO_DENSITY)

    def draw(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        scales = [self.scale(name) for name in self.sites]
        base = dist.Normal(scales[0].new_zeros(self.latent), 1.0).to_event(1)
        z = self.sample_auxiliary("noise", base.mask(False))
        features = self.trunk(z)[0]
        centres, values = [], {}
        with _RefusingValues():
            for name, head, scale in zip(self.sites, self.heads, scales, strict=True):
                centres.append(self.loc(name) + scale * head(features.to(scale), scale))
                values[name] = self.draw_normal(name, centres[-1], scale)
        # So far the sites hold log q(w | z). This one turns that into log q(w).
        self.sample_auxiliary(
            "information",
            _Term(lambda: -self._information(z, scales), z),
            bound=partial(self._bound, z, features, centres, scales, values),
        )
        return values

    def _gram(self, scales: list[Tensor]) -> Callable[[Tensor], Tensor]:
        grams = [head.gram(scale) for head, scale in zip(self.heads, scales, strict=True)]
        return lambda rows: torch.stack([gram(rows) for gram in grams]).sum(0)

    def _gram_matrix(self, scales: list[Tensor]) -> Tensor:
        identity = torch.eye(self.latent, dtype=torch.float64, device=scales[0].device)
        return self._gram(scales)(identity)

    def _information(self, z: Tensor, scales: list[Tensor]) -> Tensor:
        if self.log_det == "exact":
            jacobian = self.trunk.with_jacobian(z)[1].double()
            return information.exact(precision(jacobian, self._gram_matrix(scales))).to(z)
        gram, estimate = self._gram(scales), ESTIMATORS[str(self.log_det)]

        def at(point: Tensor) -> Tensor:
            pull_back = torch.func.vjp(lambda z: self.trunk(z)[0], point)[1]
            return estimate(
                lambda v: v + pull_back(gram(self.trunk(point, v[None])[1])[0])[0], point
            )

        found = torch.stack([at(point) for point in z.double().reshape(-1, self.latent)])
        return found.reshape(z.shape[:-1]).to(z)

    def _bound(
        self,
        z: Tensor,
        features: Tensor,
        centres: list[Tensor],
        scales: list[Tensor],
        values: dict[str, Tensor],
        msg: Message,
    ) -> Tensor:
        pulls = []
        for name, head, centre, scale in zip(self.sites, self.heads, centres, scales, strict=True):
            free = biject_to(self.sites[name].support).inv(values[name])
            pulls.append(head.adjoint(((free - centre) / scale).double(), scale))
        pull = torch.stack(pulls).sum(0)
        evidence = Evidence(self.trunk, self._gram_matrix(scales), features.double(), pull)
        return log_ratio_bound(evidence, z.double()).to(z)


class _Term(dist.Delta):
    """A term of the log density that is worked out only if something asks for it."""

    def __init__(self, term: Callable[[], Tensor], z: Tensor) -> None:
        super().__init__(z.new_zeros(z.shape[:-1]))
        self.term = term

    def expand(self, batch_shape: Any, _instance: Any = None) -> "_Term":
        return self

    def log_prob(self, value: Tensor) -> Tensor:
        return self.term()


class _RefusingValues(pyro.poutine.messenger.Messenger):
    """Conditioning a guide on values is how Pyro asks for their density."""

    def _pyro_post_sample(self, msg: Message) -> None:
        if msg["is_observed"]:
            raise NotImplementedError(_NO_DENSITY)
