"""Scalars to plot draws of. Most are chosen so that a network's symmetries leave them alone."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from torch import Tensor

from ...distributions.tools import is_positive
from ...model.sites import Message, element_log_prob
from ...posterior.outputs import mean_of
from ..blank import Blank
from ..fit import Fit
from ..rows import observed_axes, to_numpy
from ..study import Study
from .style import element_label, some, target_label

Quantities = dict[str, np.ndarray]
"""From a label to its draws, one chain after another."""

_NAMED = 9
_SCALES = 3
_WEIGHTS = 3


def named(study: Study, fit: Fit) -> Quantities:
    """Some elements of each site that the user named."""
    found: Quantities = {}
    for site in study.sites:
        with suppress(Blank):
            found |= _elements(fit, site, max(_NAMED // len(study.sites), 1))
    return found


def invariant(study: Study, fit: Fit) -> Quantities:
    """The scales, and the predictions at three rows."""
    found: Quantities = {}
    for site in _scales(fit)[-_SCALES:]:
        found[site if fit.sizes[site] == 1 else f"mean of {site}"] = fit.site_draws(site).mean(1)
    with suppress(Blank):
        found |= _predictions(study, fit)
    return found


def weights(fit: Fit) -> Quantities:
    """An element or two of some other sites."""
    latents = fit.sizes if fit.dataset is None else fit.dataset.description.latents
    sites = [site for site in latents if site in fit.sizes and site not in _scales(fit)]
    found: Quantities = {}
    for index in some(len(sites), _WEIGHTS):
        found |= _elements(fit, sites[index], -(-_WEIGHTS // len(sites)))
    return dict(list(found.items())[:_WEIGHTS])


def _elements(fit: Fit, site: str, most: int) -> Quantities:
    draws = fit.site_draws(site)
    size = draws.shape[1]
    return {element_label(site, index, size): draws[:, index] for index in some(size, most)}


def _scales(fit: Fit) -> list[str]:
    latents = {} if fit.dataset is None else fit.dataset.description.latents
    return [n for n, site in latents.items() if is_positive(site.support) and n in fit.sizes]


def _predictions(study: Study, fit: Fit) -> Iterator[tuple[str, np.ndarray]]:
    """The first output's mean; for classes, the probability of the target."""
    site = next(iter(study.outputs), None)
    if site is None or site not in observed_axes(fit.rows):
        return
    if study.test is None:
        study.require_same_rows(fit)
    axis, classes = observed_axes(fit.rows)[site], study.outputs[site]

    def read(sites: dict[str, Message]) -> dict[str, Tensor]:
        values = element_log_prob(sites[site]).exp() if classes else mean_of(sites[site])
        return {"first": values.movedim(axis, 0).reshape(values.shape[axis], -1)[:, 0].clone()}

    draws = fit.evaluation(fit.kept_draws).collect(read, {"first": 0})["first"]
    output = (study.anchor or fit).output(site)
    name = element_label(target_label(study, site), 0, output.target.shape[1])
    what = f"P(true {name})" if classes else f"mean {name}"
    # Low, middling and high predictions; for classes uncertain ones, as the rest sit at 1.
    key = output.spread[:, 0].reshape(len(output.mean), -1).max(1) if classes else output.mean[:, 0]
    scored = np.flatnonzero(output.scored[:, 0])
    order = scored[np.argsort(key[scored])]
    for level in ((0.8, 0.9, 0.99) if classes else (0.1, 0.5, 0.9))[: len(order)]:
        row = order[int(level * len(order))]
        yield f"{what}, {study.predicted} row {row}", to_numpy(draws[:, row])
