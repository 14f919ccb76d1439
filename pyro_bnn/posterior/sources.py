"""Posteriors that need no fitting here."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from pyro.infer.autoguide import AutoGuide

from ..guides import Dropout, Guide
from ..model.data import bind
from ..model.dataset import Dataset, load_dataset, split_pair
from ..model.parameters import Parameters
from ..model.snapshot import snapshot
from ..objectives.elbo import run_guide
from ..runtime import require_count
from .base import Posterior
from .diagnostics import Diagnostics
from .empirical import DrawsPosterior
from .prior import PriorPosterior
from .trained import adopt_weights
from .variational import GuidePosterior


def prior(model: Callable[..., Any], x: Any, y: Any = None) -> Posterior:
    """The model's prior, for predictive checks.

    `y` only tells which sites are observed; without it, that is taken to be the last one.
    """
    (model,) = snapshot(model)
    dataset, parameters = load_dataset(model, x, y, Parameters(), 0, given=())
    return PriorPosterior(parameters, dataset)


def from_guide(
    model: Callable[..., Any], guide: Callable[..., Any], *, data: Any = None
) -> Posterior:
    """A snapshot of a guide that was trained elsewhere, with its values in Pyro's store.

    `data=(x, y)` is needed for the free energy, for `to_arviz`, and by a guide that reads them.

    A `Dropout` that was never fitted takes the network's weights as they are. A site that the
    network lacks, such as a noise scale, is then estimated from `data`.
    """
    fresh = isinstance(guide, Guide) and not guide.sites
    untrained = (fresh and not isinstance(guide, Dropout)) or (
        isinstance(guide, AutoGuide) and guide.prototype_trace is None and not [*guide.parameters()]
    )
    if untrained:
        raise ValueError("the guide has never seen data; fit it first, or use svi")
    model, guide = snapshot(model, guide)
    if isinstance(guide, Guide):
        model = guide.adapt(model)
    dataset, parameters = _load(model, data)
    if fresh and isinstance(guide, Dropout):
        adopt_weights(guide, dataset, parameters)
    arguments = bind(guide, None, None) if dataset is None else dataset.data
    try:
        parameters = parameters.extended(lambda: run_guide(guide, arguments), 0, trained=True)
    except (AttributeError, TypeError) as error:
        if dataset is not None:
            raise
        raise ValueError(f"the guide needs data=(x, y) to run: {error}") from error
    if dataset is None:  # The model has not run, so which parameters it reads is not known.
        parameters = parameters.with_store()
    return GuidePosterior(model, guide, parameters, dataset, Diagnostics(method="guide"))


def from_draws(
    model: Callable[..., Any], draws: Mapping[str, Any], *, data: Any = None, chains: int = 1
) -> Posterior:
    """Draws made elsewhere: a dict from site to draws, chain after chain on axis 0.

    `data=(x, y)` are the rows that were fitted. `log_likelihood`, and all that `to_arviz` adds to
    the draws, need them. With them, the draws' names and shapes are checked at once.
    """
    tensors = {name: torch.as_tensor(value).detach().clone() for name, value in draws.items()}
    counts = {name: len(value) if value.dim() else 0 for name, value in tensors.items()}
    if len({*counts.values()}) != 1 or 0 in counts.values():
        raise ValueError(f"every site needs the same number of draws on axis 0, but has {counts}")
    if max(counts.values()) % require_count("chains", chains):
        raise ValueError(f"{max(counts.values())} draws do not split into {chains} chains")
    (model,) = snapshot(model)
    dataset, parameters = _load(model, data)
    if dataset is None:
        parameters = parameters.with_store()
    else:
        tensors = dataset.description.conform(tensors)
    diagnostics = Diagnostics(method="draws")
    return DrawsPosterior(model, tensors, parameters, dataset, diagnostics, chains=chains)


def _load(model: Callable[..., Any], data: Any) -> tuple[Dataset | None, Parameters]:
    if data is None:
        return None, Parameters()
    x, y = split_pair("data", data)
    return load_dataset(model, x, y, Parameters(), 0, trained=True)
