"""One run of a Pyro program, and the log probability of its sites."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from ..distributions.tools import unwrap
from .data import Data

Message = dict[str, Any]
"""Pyro's record of one `sample` statement."""

Choose = Callable[[Message], Tensor | None]


class Sites(pyro.poutine.messenger.Messenger):
    """Collects sample statements. `choose` may give an unobserved site its value."""

    def __init__(self, choose: Choose | None = None) -> None:
        super().__init__()
        self.choose = choose
        self.messages: dict[str, Message] = {}
        self.subsampled: list[str] = []

    def _pyro_sample(self, msg: Message) -> None:
        if self.choose is not None and msg["value"] is None and not site_is_subsample(msg):
            msg["value"] = self.choose(msg)

    def _pyro_post_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            if len(msg["value"]) != msg["fn"].size:
                self.subsampled.append(msg["name"])
        elif msg["name"] in self.messages:
            raise ValueError(f"two sample sites are named {msg['name']!r}")
        else:
            self.messages[msg["name"]] = msg


class ScaleSites(pyro.poutine.messenger.Messenger):
    """Multiplies the log probability of the sites `names` by `scale`."""

    def __init__(self, names: Collection[str], scale: float) -> None:
        super().__init__()
        self.names, self.scale = names, scale

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.names:
            msg["scale"] = msg["scale"] * self.scale


def run(
    program: Callable[..., Any], data: Data, values: Mapping[str, Tensor] | None = None
) -> dict[str, Message]:
    """The program's sites. Those in `values` take them, and the others are drawn."""
    with Sites(None if values is None else lambda msg: values.get(msg["name"])) as sites:
        data.call(program)
    return sites.messages


def is_deterministic(msg: Message) -> bool:
    """True for `pyro.deterministic`, and for a site that `poutine.reparam` has replaced."""
    fn = msg["fn"]
    while isinstance(fn, dist.Independent):
        fn = fn.base_dist
    return msg["is_observed"] and isinstance(fn, dist.MaskedDistribution) and fn._mask is False


def is_factor(msg: Message) -> bool:
    return isinstance(msg["fn"], dist.Unit)


def is_partly_masked(msg: Message) -> bool:
    mask = unwrap(msg["fn"], msg["mask"])[1]
    return mask is not None and mask.dim() > 0


def _scorable(msg: Message) -> Tensor:
    """The site's value. Masked targets are replaced, since a NaN there would reach the gradient."""
    value = msg["value"]
    if not (msg["is_observed"] and is_partly_masked(msg) and value.is_floating_point()):
        return value
    distribution, mask = unwrap(msg["fn"], msg["mask"])
    if mask is None or not value.numel():
        return value
    support, filler = distribution.support, torch.zeros_like(value)
    if not support.is_discrete:
        transform = biject_to(support)
        filler = transform(value.new_zeros(transform.inverse_shape(value.shape))).detach()
    return torch.where(mask.reshape(mask.shape + (1,) * support.event_dim), value, filler)


def element_log_prob(msg: Message, value: Tensor | None = None) -> Tensor:
    """The log probability of each element: zero where it is masked, and not scaled."""
    distribution, mask = unwrap(msg["fn"], msg["mask"])
    log_prob = distribution.log_prob(_scorable(msg) if value is None else value)
    return log_prob if mask is None else torch.where(mask, log_prob, 0)


def weighted(msg: Message, log_prob: Tensor) -> Tensor:
    """Sum a quantity of the site's batch shape under the site's scale and mask."""
    scale = msg["scale"]
    if msg["mask"] is not None:
        log_prob = torch.where(torch.as_tensor(msg["mask"], device=log_prob.device), log_prob, 0)
    return (log_prob if not isinstance(scale, Tensor) and scale == 1 else log_prob * scale).sum()


def total_log_prob(msg: Message) -> Tensor:
    """What the site adds to the log density."""
    fn, mask = unwrap(msg["fn"], msg["mask"])
    plain = type(fn) is dist.Normal and mask is None and not isinstance(msg["scale"], Tensor)
    if plain and not torch.is_grad_enabled() and msg["value"].shape == fn.batch_shape:
        # `log_prob` makes six tensors the size of all draws of a weight, and this makes two.
        z = (msg["value"] - fn.loc) / fn.scale
        spread = fn.scale.log().sum() + z.numel() * math.log(2 * math.pi) / 2
        return (z.mul_(z).sum() / 2 + spread) * -msg["scale"]
    return weighted(msg, msg["fn"].log_prob(_scorable(msg)))


def by_row(elements: Tensor, axis: int) -> Tensor:
    """Sum everything but the rows."""
    return elements.movedim(axis, 0).reshape(elements.shape[axis], -1).sum(1)


def row_log_prob(sites: Mapping[str, Message], axes: Mapping[str, int]) -> Tensor:
    """Each row's log probability, over the sites whose rows lie along `axes`."""
    rows = [by_row(element_log_prob(sites[name]), axis) for name, axis in axes.items()]
    return torch.stack(rows).sum(0)
