"""Where the chains of NUTS start, and the coordinates that they move in."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Cauchy, Laplace, Normal, StudentT

from ..distributions.tools import is_real, typical_value, unwrap
from ..guides import Collapsed, Guide, PerUnit
from ..guides.layers import find_layers
from ..guides.output_layer import find_output_layer
from ..model.data import Data
from ..model.dataset import Dataset
from ..model.description import Description
from ..model.faults import explain_failure
from ..model.parameters import Parameters
from ..model.sites import Sites
from ..objectives.log_joint import LogJoint
from ..posterior.base import Posterior
from ..runtime import derive_seed
from .planning import plan_fit
from .together import run_together

LARGE = 200
"""Latent values beyond which a network's chains start from variational fits."""
_STEPS = 1000
_ATTEMPTS = 20
_LOCATION_SCALE = (Cauchy, Laplace, Normal, StudentT)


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


def short_fits(dataset: Dataset, x: Any, y: Any, count: int, seed: int) -> list[Posterior | None]:
    """One for each chain, so that they can still disagree. None stands for a fit that failed.

    From the prior, a chain may spend its whole warm-up taking part of the signal for noise.
    """
    model = dataset.model
    family: type[Guide] = PerUnit
    with suppress(ValueError), Parameters().running(0):
        if dataset.loader is None and find_output_layer(dataset.description):
            family = Collapsed
    seeds = [derive_seed(seed, chain) for chain in range(count)]
    try:
        plans = [plan_fit(model, family(model), x, y, steps=_STEPS, seed=s) for s in seeds]
    except ValueError:  # NUTS takes some models that these guides refuse.
        return [None] * count
    return [fit if isinstance(fit, Posterior) else None for fit in run_together(plans)]


def start(
    joint: LogJoint,
    data: Data,
    dataset: Dataset,
    parameters: Parameters,
    init: Posterior | Mapping[str, Any] | None,
    seed: int,
) -> Tensor:
    """A point of finite density."""
    description = dataset.description
    if isinstance(init, Posterior):
        drawn = description.conform(init.sample(1, seed=seed))
        given = {name: value[0] for name, value in drawn.items()}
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
        with parameters.running(derive_seed(seed, attempt)), torch.no_grad():
            with Sites(choose) as sites:
                description.sample.call(description.model)
            values = {name: sites.messages[name]["value"] for name in description.latents}
            flat = joint.flatten(values, description.sample)
            if joint.potential(flat, data).isfinite():
                return flat
    cause = explain_failure(dataset, parameters, values) or "a start lies outside its support"
    raise ValueError(f"NUTS found no start of finite density: {cause}")
