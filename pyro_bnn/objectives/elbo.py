"""The variational free energy, in a form that can be recorded: it never branches on a value."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions.util import sum_rightmost
from pyro.poutine.guide import GuideMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Independent, kl_divergence

from ..distributions.tools import unwrap
from ..guides import Guide
from ..model.data import Data
from ..model.sites import (
    Message,
    element_log_prob,
    is_deterministic,
    is_factor,
    run,
    total_log_prob,
    weighted,
)


class Terms(NamedTuple):
    """One draw's share of the free energy: `rows + other + kl`."""

    rows: Tensor
    """The negative log likelihood of the rows given."""
    other: Tensor
    """That of observed sites without rows."""
    kl: Tensor
    """KL(guide, prior), in closed form where there is one."""
    sampled_kl: Tensor
    """The same as `log q - log p` at the draw, which varies less where q is nearly exact."""


def run_guide(guide: Callable[..., Any], data: Data) -> dict[str, Message]:
    """The guide's sites."""
    if not isinstance(guide, GuideMessenger):
        with _DirichletFromGammas(), _NormalInPlace():
            return run(guide, data)
    data.call(guide)  # This kind of guide runs inside the model.
    sites = guide.get_traces()[1].nodes.items()
    return {n: msg for n, msg in sites if msg["type"] == "sample" and not site_is_subsample(msg)}


def elbo_terms(
    model: Callable[..., Any],
    guide: Callable[..., Any],
    data: Data,
    row_sites: Mapping[str, int],
    *,
    guide_data: Data | None = None,
    training: bool = False,
    weights: Tensor | None = None,
) -> Terms:
    """Draw once from the guide and score the draw. `training` allows the guide's own estimator.

    `row_sites` gives the axis of each such site's rows, and `weights` a factor for each row.
    """
    drawn = run_guide(guide, guide_data or data)
    ours = training and isinstance(guide, Guide)
    with guide.training_context(drawn) if ours else nullcontext():  # type: ignore[attr-defined]
        scored = run(model, data, {name: msg["value"] for name, msg in drawn.items()})
    parts: dict[str, list[Tensor]] = {name: [] for name in Terms._fields}
    exact = _closed_forms(scored, drawn)
    for name, msg in scored.items():
        if is_deterministic(msg):
            continue
        if weights is not None and name in row_sites:
            parts["rows"].append(-_weighted_rows(msg, row_sites[name], weights))
        elif msg["is_observed"] and (name in row_sites or not is_factor(msg)):
            parts["rows" if name in row_sites else "other"].append(-total_log_prob(msg))
        elif (
            msg["is_observed"] or name in drawn
        ):  # A loss that enumerates lets the guide lack sites.
            if not (training and name in exact):
                parts["sampled_kl"].append(-total_log_prob(msg))
            parts["kl"].append(exact[name][1] if name in exact else parts["sampled_kl"][-1])
    replaced = {source for source, _ in exact.values()} | exact.keys()
    for name, msg in drawn.items():
        if is_deterministic(msg) or (training and name in replaced):
            continue
        # Where training only approximates a log density, a site may offer a bound in its place.
        log_q = total_log_prob(msg) if training else msg["infer"].get("bound", total_log_prob)(msg)
        parts["sampled_kl"].append(log_q)
        if name not in replaced:
            parts["kl"].append(log_q)
    zero = next(term for terms in parts.values() for term in terms).new_zeros(())
    return Terms(*(sum(terms, zero) for terms in parts.values()))


def _weighted_rows(msg: Message, axis: int, weights: Tensor) -> Tensor:
    """Pyro's own scale cannot weight rows that lie inside the site's event."""
    elements, scale = element_log_prob(msg), msg["scale"]
    if isinstance(scale, Tensor):
        inside = len(msg["fn"].event_shape) - len(unwrap(msg["fn"])[0].event_shape)
        scale = scale.reshape(scale.shape + (1,) * inside)
    weights = weights.to(elements).reshape(-1, *[1] * (elements.dim() - axis - 1))
    return (elements * (weights * scale)).sum()


def _closed_forms(
    scored: Mapping[str, Message], drawn: Mapping[str, Message]
) -> dict[str, tuple[str, Tensor]]:
    """For each latent site with a closed-form KL: the guide's site that draws it, and the KL.

    The KL integrates over a site with all else held fixed, so the site's prior must not depend on
    anything that the guide draws after it.
    """
    position = {name: index for index, name in enumerate(drawn)}
    # An autoguide draws an auxiliary site, and hands the very same tensor on through a Delta.
    origin = {id(msg["value"]): name for name, msg in reversed(list(drawn.items()))}
    exact = {}
    latest = -1
    for name, msg in scored.items():
        if msg["is_observed"] or name not in drawn:
            continue
        source = origin[id(drawn[name]["value"])]
        if position[source] > latest and _count_alike(drawn[source], msg):
            kl = _kl(drawn[source]["fn"], msg["fn"])
            if kl is not None:
                exact[name] = source, weighted(msg, kl)
        latest = max(latest, position[source])
    return exact


def _count_alike(a: Message, b: Message) -> bool:
    """Whether two sites have one plain scale and no mask, as the two halves of a KL must."""
    plain = all(m["mask"] is None and not isinstance(m["scale"], Tensor) for m in (a, b))
    return plain and a["scale"] == b["scale"]


def _kl(guide: Any, prior: Any) -> Tensor | None:
    (q, q_mask), (p, p_mask) = unwrap(guide), unwrap(prior)
    if isinstance(q, dist.Delta) or q_mask is not None or p_mask is not None:
        return None
    if guide.shape() != prior.shape() or q.event_shape != p.event_shape:
        return None
    if type(q) is type(p) is dist.Normal:
        # torch's form divides before its square and its log, which costs a large network two more
        # passes over its weights.
        distance = q.scale.square() + (q.loc - p.loc).square()
        kl = distance * (0.5 / p.scale.square()) - q.scale.log() + (p.scale.log() - 0.5)
    else:
        try:
            kl = kl_divergence(q, p)
        except NotImplementedError:
            return None
    return sum_rightmost(kl, prior.event_dim - len(p.event_shape))


class _NormalInPlace(pyro.poutine.messenger.Messenger):
    """The same draw as `rsample`'s. For many weights, its two new tensors double the time."""

    def _pyro_sample(self, msg: Message) -> None:
        fn, mask = unwrap(msg["fn"])
        plain = type(fn) is dist.Normal and mask is None and not (msg["args"] or msg["kwargs"])
        if plain and msg["value"] is None and not torch.is_grad_enabled():
            noise = torch.empty(fn.loc.shape, dtype=fn.loc.dtype, device=fn.loc.device).normal_()
            msg["value"] = noise.mul_(fn.scale).add_(fn.loc)


class _DirichletFromGammas(pyro.poutine.messenger.Messenger):
    """torch draws Beta and Dirichlet values through a custom gradient that XLA cannot follow."""

    def _pyro_sample(self, msg: Message) -> None:
        fn = msg["fn"]
        while isinstance(fn, Independent):
            fn = fn.base_dist
        if msg["value"] is not None or type(fn) not in (dist.Beta, dist.Dirichlet):
            return
        if fn.has_rsample:
            beta = isinstance(fn, dist.Beta)
            concentration = (fn._dirichlet if beta else fn).concentration
            gammas = dist.Gamma(concentration, torch.ones_like(concentration)).rsample()
            limits = torch.finfo(gammas.dtype)
            value = (gammas / gammas.sum(-1, keepdim=True)).clamp(limits.tiny, 1 - limits.eps)
            msg["value"] = value[..., 0] if beta else value
