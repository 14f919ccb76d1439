"""Where the chains of NUTS start, and the coordinates that they move in."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Cauchy, Laplace, Normal, StudentT

from ..distributions.tools import is_real, typical_value, unwrap
from ..guides import Collapsed, PerUnit
from ..guides.layers import find_layers
from ..guides.output_layer import is_cheap_to_collapse
from ..model.data import Data
from ..model.dataset import Dataset
from ..model.description import BLOCK_ELEMENTS, Description
from ..model.faults import explain_failure
from ..model.parameters import Parameters
from ..model.sites import Sites
from ..objectives.log_joint import LogJoint
from ..posterior.base import Posterior
from ..posterior.evaluation import concatenate
from ..posterior.vectorise import Tensors, map_draws
from ..runtime import derive_seed
from .planning import plan_fit
from .together import run_together
from .warm import point_of

Init = Posterior | Mapping[str, Any] | str | None

_LARGE = 200
"""Latent values beyond which a network's chains start from variational fits."""
_STEPS = 1000
_ATTEMPTS = 20
_LOCATION_SCALE = (Cauchy, Laplace, Normal, StudentT)


@dataclass(frozen=True)
class Space:
    """A model on all of its rows, over the flat vector that a chain moves."""

    dataset: Dataset
    parameters: Parameters
    joint: LogJoint
    data: Data
    is_network: bool

    @classmethod
    def of(cls, dataset: Dataset, parameters: Parameters, *, centred: bool) -> "Space":
        with parameters.running(0):
            network = network_sites(dataset.description)
        non_centred = frozenset(name for name, latent in network.items() if latent and not centred)
        joint = LogJoint(dataset.description, non_centred)
        return cls(dataset, parameters, joint, dataset.in_memory(), bool(network))

    def starts(self, init: Init, x: Any, y: Any, chains: int, seed: int) -> list[Tensor]:
        """One for each chain. `init`, `x` and `y` are as `nuts` was given them."""
        origins = [None if isinstance(init, str) else init] * chains
        is_large = self.is_network and self.dataset.description.size > _LARGE
        if init == "svi" or (init is None and is_large):
            origins = [*_short_fits(self.dataset, x, y, chains, derive_seed(seed, 3))]
        return [self._start(each, derive_seed(seed, 1, i)) for i, each in enumerate(origins)]

    def constrain(self, flat: Tensor) -> Tensors:
        """The sites' values, for vectors with the draws first."""

        def one(draw: Tensors) -> Tensors:
            return self.joint.constrain(draw["flat"], self.data)

        description = self.dataset.description
        cost = description.size + description.rows.count * description.row_cost
        parts = flat.split(max(1, BLOCK_ELEMENTS // cost))
        with self.parameters.running(0):
            return concatenate(map_draws(one, {"flat": part}, len(part)) for part in parts)

    def _start(self, init: Posterior | Mapping[str, Any] | None, seed: int) -> Tensor:
        """A point of finite density."""
        description = self.dataset.description
        if isinstance(init, Posterior):
            given = point_of(init, description, seed)
        else:
            description.require_sites(init or ())
            given = {
                name: torch.as_tensor(value).detach().to(like).expand_as(like)
                for name, value in (init or {}).items()
                for like in [description.sites[name].typical]
            }

        def choose(msg: dict[str, Any]) -> Tensor | None:
            return given[msg["name"]] if msg["name"] in given else typical_value(msg["fn"])

        for attempt in range(_ATTEMPTS):
            with self.parameters.running(derive_seed(seed, attempt)), torch.no_grad():
                with Sites(choose) as sites:
                    description.sample.call(description.model)
                values = {name: sites.messages[name]["value"] for name in description.latents}
                flat = self.joint.flatten(values, description.sample)
                if self.joint.potential(flat, self.data).isfinite():
                    return flat
        cause = explain_failure(self.dataset, self.parameters, values)
        raise ValueError(
            f"NUTS found no start of finite density: {cause or 'a start lies outside its support'}"
        )


def network_sites(description: Description) -> dict[str, bool]:
    """The weights and biases of a model of several layers, and whether each has a latent scale.

    The data leave most of a network's directions to the prior, where weights and scale form a
    funnel. They pin a single layer's, which is better sampled as it is written.
    """
    real = [name for name, site in description.latents.items() if is_real(site.support)]
    layers, sites = find_layers(description, real)
    priors = {n: unwrap(sites[n]["fn"])[0] for layer in layers.values() for n in layer.sites}
    return {
        name: isinstance(prior, _LOCATION_SCALE) and prior.scale.requires_grad
        for name, prior in priors.items()
        if len(layers) > 1
    }


def _short_fits(dataset: Dataset, x: Any, y: Any, count: int, seed: int) -> list[Posterior | None]:
    """One for each chain, so that they can still disagree. None stands for a fit that failed.

    From the prior, a chain may spend its whole warm-up taking part of the signal for noise.
    """
    model = dataset.model
    with Parameters().running(0):
        collapses = dataset.loader is None and is_cheap_to_collapse(dataset.description)
    family = Collapsed if collapses else PerUnit
    seeds = [derive_seed(seed, chain) for chain in range(count)]
    try:
        plans = [plan_fit(model, family(model), x, y, steps=_STEPS, seed=s) for s in seeds]
    except ValueError:  # NUTS takes some models that these guides refuse.
        return [None] * count
    return [fit if isinstance(fit, Posterior) else None for fit in run_together(plans)]
