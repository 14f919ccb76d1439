"""The log joint density, over one flat vector of unconstrained latent values."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import AffineTransform, Transform, biject_to

from ..distributions.tools import unwrap
from ..model.data import Data
from ..model.description import Description
from ..model.sites import Message, Sites, is_deterministic, total_log_prob


@dataclass(frozen=True)
class LogJoint:
    """Each site is constrained as the model runs, so a support may depend on earlier sites."""

    description: Description
    non_centred: frozenset[str] = frozenset()
    """Sites that the vector holds in units of their prior's scale, from its location."""

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        return {
            name: torch.Size(biject_to(site.support).inverse_shape(site.typical.shape))
            for name, site in self.description.latents.items()
        }

    def run(self, flat: Tensor, data: Data) -> tuple[dict[str, Message], Tensor]:
        """The model's sites at `flat`, and the log determinant of the map to their values."""
        parts = flat.split([shape.numel() for shape in self.shapes.values()])
        unconstrained = dict(zip(self.shapes, parts, strict=True))
        log_dets = []

        def constrain(msg: Message) -> Tensor:
            name = msg["name"]
            if name not in unconstrained:
                raise ValueError(f"the model does not draw the site {name!r} on every run")
            free = unconstrained[name].reshape(self.shapes[name])
            free = free.to(self.description.sites[name].typical.dtype)
            transform = self._transform(msg)
            value = transform(free)
            log_dets.append(transform.log_abs_det_jacobian(free, value).sum())
            return value

        with Sites(constrain) as sites:
            data.call(self.description.model)
        return sites.messages, sum(log_dets, flat.new_zeros(()))

    def potential(self, flat: Tensor, data: Data) -> Tensor:
        """The negative log density of `flat`, which is what NUTS samples from."""
        messages, log_det = self.run(flat, data)
        scored = (total_log_prob(msg) for msg in messages.values() if not is_deterministic(msg))
        return -sum(scored, log_det)

    def prior_and_likelihood(self, flat: Tensor, data: Data) -> tuple[Tensor, Tensor]:
        """The log density of `flat` under draws from the model, and the rest of the log joint."""
        messages, log_prior = self.run(flat, data)
        rest = flat.new_zeros(())
        for msg in messages.values():
            if is_deterministic(msg):
                continue
            if msg["is_observed"]:
                rest = rest + total_log_prob(msg)
                continue
            # A draw ignores the site's scale, so that belongs to the rest.
            drawn = unwrap(msg["fn"])[0].log_prob(msg["value"]).sum()
            log_prior, rest = log_prior + drawn, rest + (total_log_prob(msg) - drawn)
        return log_prior, rest

    def constrain(self, flat: Tensor, data: Data) -> dict[str, Tensor]:
        messages = self.run(flat, data)[0]
        return {name: messages[name]["value"] for name in self.shapes}

    def flatten(self, values: Mapping[str, Tensor], data: Data) -> Tensor:
        """The inverse of `constrain`."""
        with Sites(lambda msg: values.get(msg["name"])) as sites:
            data.call(self.description.model)
        messages = [sites.messages[name] for name in self.shapes]
        return torch.cat([self._transform(m).inv(m["value"]).reshape(-1) for m in messages])

    def _transform(self, msg: Message) -> Transform:
        if msg["name"] not in self.non_centred:
            return biject_to(msg["fn"].support)
        prior = unwrap(msg["fn"])[0]
        return AffineTransform(prior.loc, prior.scale)
