"""Find a linear output layer under Gaussian noise, and its exact conditional posterior."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyro
import torch
from torch import Tensor
from torch.distributions import Normal

from ..distributions.tools import unwrap
from ..model.data import Data
from ..model.description import Description
from ..model.sites import Message, element_log_prob, is_deterministic, run
from .products import Product, Uses

CHEAP_WORK = 51 * 51 * (50_000 + 51)
"""That of 50 units and a bias on 50,000 rows."""


class Conditional(NamedTuple):
    """For each output, a normal distribution over its weights and then its bias, in float64."""

    mean: Tensor
    """(outputs, features)"""
    precision_tril: Tensor
    """(outputs, features, features), or (1, features, features) if all outputs share it."""


@dataclass(frozen=True)
class OutputLayer:
    """The observed mean is `offset + gain · (features @ weight + bias)`; only `gain` is fixed."""

    observed: str
    weight: str
    bias: str | None
    zeros: dict[str, Tensor]
    gain: Tensor
    transposed: bool
    """Whether the weight is stored (outputs, features)."""
    shared: bool = False

    @property
    def width(self) -> int:
        """The features of each output, with any bias."""
        return sum(zero.numel() for zero in self.zeros.values()) // len(self.gain)

    def elements(self, rows: int) -> int:
        """Those of the largest tensors that one draw's conditional makes."""
        return (1 if self.shared else len(self.gain)) * self.width * (rows + self.width)

    def run(
        self, model: Callable[..., Any], data: Data, values: Mapping[str, Tensor]
    ) -> tuple[dict[str, Message], Tensor]:
        """The model's sites and the layer's features; the layer is zero unless `values` give it."""
        values = self.zeros | dict(values)
        with pyro.poutine.block(), Uses({self.weight: values[self.weight]}) as uses:
            sites = run(model, data, values)
        features = uses.products[self.weight][0].x
        ones = [] if self.bias is None else [torch.ones_like(features[:, :1])]
        return sites, torch.cat([features, *ones], 1)

    def stack(self, values: Mapping[str, Tensor]) -> Tensor:
        """The layer's sites as one matrix of (outputs, features)."""
        weight = values[self.weight].expand_as(self.zeros[self.weight])
        weight = (
            weight if self.transposed and weight.dim() == 2 else weight.reshape(len(weight), -1).T
        )
        if self.bias is None:
            return weight
        return torch.cat(
            [weight, values[self.bias].expand_as(self.zeros[self.bias]).reshape(-1, 1)], 1
        )

    def unstack(self, matrix: Tensor) -> dict[str, Tensor]:
        weight = matrix if self.bias is None else matrix[:, :-1]
        parts = {self.weight: weight if self.transposed else weight.T, self.bias: matrix[:, -1]}
        return {name: parts[name].reshape(zero.shape).to(zero) for name, zero in self.zeros.items()}

    def precisions(self, sites: Mapping[str, Message]) -> tuple[Tensor, Tensor]:
        """That of each target, as (outputs, rows), and of each weight's prior."""
        msg = sites[self.observed]
        noise, mask = unwrap(msg["fn"], msg["mask"])
        scale = msg["scale"]
        if isinstance(scale, Tensor):
            scale = scale.reshape(scale.shape + (1,) * msg["fn"].event_dim)
        precision = scale / noise.scale.double().square()
        if mask is not None:
            precision = torch.where(mask, precision, 0)
        spreads = self.stack({name: unwrap(sites[name]["fn"])[0].scale for name in self.zeros})
        return self.by_output(precision.expand_as(noise.loc)), spreads.double() ** -2

    def conditional(self, sites: Mapping[str, Message], features: Tensor) -> Conditional:
        """From a run at which the layer is zero."""
        msg, features, gain = sites[self.observed], features.double(), self.gain[:, None]
        offset = unwrap(msg["fn"])[0].loc
        of_targets, of_prior = self.precisions(sites)
        residual = self.by_output(msg["value"].reshape(offset.shape).double() - offset.double())
        residual = torch.where(of_targets > 0, residual, 0)  # A masked target may be NaN.
        centre = self.stack({name: unwrap(sites[name]["fn"])[0].loc for name in self.zeros})
        pull = (gain * of_targets * residual) @ features + of_prior * centre
        weights = gain.square() * of_targets
        if self.shared:
            gram = (features.T @ (weights[0, :, None] * features))[None]
            precision = gram + of_prior[:1].diag_embed()
        else:
            precision = features.T @ (weights[:, :, None] * features) + of_prior.diag_embed()
        tril, failed = torch.linalg.cholesky_ex(precision)  # The plain call would wait for a GPU.
        tril = torch.where(failed.bool()[:, None, None], torch.nan, tril)
        return Conditional(solve(tril, solve(tril, pull), transposed=True), tril)

    def by_output(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, len(self.gain)).T


def solve(tril: Tensor, vectors: Tensor, *, transposed: bool = False) -> Tensor:
    """Solve each output's vector against its triangular factor, or the factor's transpose."""
    columns = vectors.T[None] if len(tril) == 1 else vectors[..., None]
    solved = torch.linalg.solve_triangular(
        tril.mT if transposed else tril, columns, upper=transposed
    )
    return solved[0].T if len(tril) == 1 else solved[..., 0]


def find_output_layer(description: Description) -> OutputLayer:
    """The layer, verified at random values of every site, or a `ValueError` that says why not."""
    observed = description.of_kind("observed")
    normal = [name for name, site in observed.items() if issubclass(site.family, Normal)]
    if not normal:
        families = ", ".join(site.family.__name__ for site in observed.values())
        raise ValueError(f"it needs normal noise, but the model observes {families or 'nothing'}")
    values = description.typical
    with torch.no_grad():
        with pyro.poutine.block(), Uses(values) as uses:
            run(description.model, description.sample, values)
        reasons = []
        for weight, (product, _) in reversed(uses.products.items()):
            for target in normal:
                try:
                    return _with_any_bias(description, target, weight, product)
                except _NotLinear as reason:
                    reasons.append(f"{weight!r} {reason}")
    raise ValueError(
        reasons[0] if reasons else "no latent weight multiplies the features by `@` or `F.linear`"
    )


def is_cheap_to_collapse(description: Description) -> bool:
    """Whether there is such a layer, and solving it takes a step only some milliseconds."""
    try:
        layer = find_output_layer(description)
    except ValueError:
        return False
    return layer.elements(description.rows.count) * layer.width <= CHEAP_WORK


class _NotLinear(Exception):
    pass


def _with_any_bias(
    description: Description, target: str, weight: str, product: Product
) -> OutputLayer:
    layer = _verified(description, target, weight, None, product)
    for name, site in reversed(description.latents.items()):
        if name != weight and site.typical.numel() == len(layer.gain):
            try:
                return _verified(description, target, weight, name, product)
            except _NotLinear:
                continue
    return layer


def _verified(
    description: Description, target: str, weight: str, bias: str | None, product: Product
) -> OutputLayer:
    latents, model, data = description.latents, description.model, description.sample
    zeros = {name: torch.zeros_like(latents[name].typical) for name in (weight, bias) if name}
    outputs = zeros[weight].numel() // product.x.shape[1]
    layer = OutputLayer(
        target, weight, bias, zeros, zeros[weight].new_ones(outputs), product.transposed
    )
    if description.sites[target].typical.numel() != len(product.x) * outputs:
        raise _NotLinear(f"does not give one output for each value of {target!r}")
    shared = True
    for trial in range(3):
        rest = _random_values(description, zeros)
        sites, features = layer.run(model, data, rest)
        for name in zeros:
            prior, mask = unwrap(sites[name]["fn"], sites[name]["mask"])
            if not isinstance(prior, Normal) or mask is not None:
                raise _NotLinear(f"needs a normal prior, not {type(prior).__name__}")
        moved_to = {name: 3 * torch.randn_like(zero) for name, zero in zeros.items()}
        moved = layer.run(model, data, rest | moved_to)[0]
        before, after = (unwrap(each[target]["fn"])[0] for each in (sites, moved))
        change = layer.by_output(after.loc - before.loc).double()
        linear = layer.stack(moved_to).double() @ features.double().T
        if trial == 0:
            gain = (change * linear).sum(1) / linear.square().sum(1)
            # Rounding must not hide that the outputs share one gain, or that it is 1.
            gain = gain.mean().expand_as(gain) if _close(gain, gain.mean()) else gain
            layer = replace(layer, gain=torch.ones_like(gain) if _close(gain, gain**0) else gain)
        if not (layer.gain.abs() > 0).all() or not _close(change, layer.gain[:, None] * linear):
            raise _NotLinear(f"does not act linearly on the mean of {target!r}")
        if not _close(after.scale, before.scale):
            raise _NotLinear(f"also sets the noise of {target!r}")
        for name, msg in sites.items():
            at_zero = zeros.get(name)
            if name == target or is_deterministic(msg):
                continue
            if not _close(element_log_prob(moved[name], at_zero), element_log_prob(msg)):
                raise _NotLinear(f"also acts on the site {name!r}")
        of_targets, of_prior = layer.precisions(sites)
        weights = layer.gain[:, None].square() * of_targets
        shared &= all(torch.equal(each, each[:1].expand_as(each)) for each in (weights, of_prior))
    return replace(layer, shared=shared)


def _random_values(description: Description, skipped: Mapping[str, Tensor]) -> dict[str, Tensor]:
    values = {}
    for name, site in description.latents.items():
        if name not in skipped:
            transform = torch.distributions.biject_to(site.support)
            free = transform.inv(site.typical)
            values[name] = transform(free + 0.3 * torch.randn_like(free))
    return values


def _close(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).nan_to_num().abs().max() <= 1e-4 * b.nan_to_num().abs().max())
