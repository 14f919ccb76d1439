"""Choose the arguments that a file holds in place of the fitted rows, by experiment."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from pyro.infer.autoguide import AutoGaussian
from torch import Tensor
from torch.distributions import biject_to

from ...guides import Guide
from ...model.data import Data, as_called
from ...model.dataset import Dataset, load_dataset
from ...model.description import Description
from ...model.sites import run
from ...objectives.elbo import run_guide
from ..base import Posterior
from ..normal import GaussianPosterior
from ..prior import PriorPosterior
from ..variational import GuidePosterior
from . import examples


class Example(NamedTuple):
    data: Data
    is_made_up: bool
    derived: tuple[str, ...]
    """The deterministic sites that have the same value on it as on the fitted rows."""
    warning: str | None = None
    """Why it is the fitted rows, where a user would not expect that."""


def guide_of(posterior: Posterior) -> Any:
    """The guide that a file must rebuild, if there is one."""
    has_one = isinstance(posterior, GuidePosterior) and not isinstance(posterior, GaussianPosterior)
    return posterior._guide if has_one else None  # type: ignore[attr-defined]


def choose_example(posterior: Posterior, draw: Mapping[str, Tensor]) -> Example | None:
    """Made-up rows on which the posterior is the same; else the real ones, if it needs any."""
    outline, guide = posterior._outline, guide_of(posterior)
    reads_rows = isinstance(guide, Guide) and guide.needs_all_rows
    if posterior._dataset is None and outline is not None:
        kept = outline.example
        return None if kept is None else Example(kept.data, outline.is_made_up, outline.derived)
    if posterior._dataset is None and reads_rows:
        raise ValueError(
            f"{type(guide).__name__} draws from the fitted rows, so to save it, give from_guide "
            "its data=(x, y)"
        )
    real = posterior._dataset or _first_seen(posterior, guide)
    if real is None:
        return None
    try:
        examples.encode(real.data)
    except examples.NotPlain:
        return None
    derived = () if outline is None else outline.derived
    if reads_rows:
        return Example(real.data, False, derived)
    has_supports = isinstance(posterior, GaussianPosterior) and bool(posterior._weights.supports)
    is_prior = isinstance(posterior, PriorPosterior)
    is_needed = guide is not None or has_supports or is_prior or posterior._parameters.buffers
    reason = "the model does not run on made-up ones, or has other sites there"
    # This guide has parameters for each row that it was set up on, though no draw reads them.
    few = real.description.count_rows(real.description.sample)
    for candidate in examples.made_up(real, few if isinstance(guide, AutoGaussian) else None):
        with suppress(Exception):  # Made-up rows may break a user's model in any way.
            data = examples.decode(examples.encode(candidate))
            found = _describe(posterior, data).description
            if not _same_sites(real.description, found, supports=bool(is_needed)):
                continue
            if not _same_draws(posterior, real, data):
                reason = "the draws depend on them"
                continue
            return Example(data, True, _same_values(posterior, real, data, draw, derived))
    return Example(real.data, False, derived, reason) if is_needed else None


def _describe(posterior: Posterior, data: Data) -> Dataset:
    outputs = None if posterior._outline is None else posterior._outline.outputs
    return load_dataset(posterior._model, data, None, posterior._parameters, 0, outputs=outputs)[0]


def _first_seen(posterior: Posterior, guide: Any) -> Dataset | None:
    """For a guide that was trained elsewhere: the arguments that it was set up on."""
    data = guide.example if isinstance(guide, Guide) else None
    trace = getattr(guide, "prototype_trace", None)
    if trace is not None and "args" in (call := trace.nodes["_INPUT"]):
        data = as_called(call["args"], call["kwargs"])
    with suppress(Exception):  # A trained network's dropout was set up without any.
        return None if data is None else _describe(posterior, data)
    return None


def _same_sites(real: Description, found: Description, *, supports: bool) -> bool:
    def outline(description: Description) -> list[Any]:
        return [(n, s.typical.shape, s.typical.dtype) for n, s in description.latents.items()]

    def mapped(description: Description) -> dict[str, Tensor]:
        return {
            name: transform(site.typical.new_ones(transform.inverse_shape(site.typical.shape)))
            for name, site in description.latents.items()
            if site.is_continuous and supports
            for transform in [biject_to(site.support)]
        }

    return outline(real) == outline(found) and _equal(mapped(real), mapped(found))


def _same_draws(posterior: Posterior, real: Dataset, data: Data) -> bool:
    guide = guide_of(posterior)
    if guide is None and not isinstance(posterior, PriorPosterior):
        return True

    def draws(data: Data) -> dict[str, Tensor]:
        """Two, as a run that takes more random numbers shows only in the next."""
        with posterior._parameters.running(0), torch.no_grad():
            runs = [
                run(posterior._model, data) if guide is None else run_guide(guide, data)
                for _ in range(2)
            ]
        return {f"{i} {n}": r[n]["value"] for i, r in enumerate(runs) for n in posterior._shapes}

    return _equal(draws(real.description.sample if guide is None else real.data), draws(data))


def _same_values(
    posterior: Posterior,
    real: Dataset,
    data: Data,
    draw: Mapping[str, Tensor],
    names: tuple[str, ...],
) -> tuple[str, ...]:
    if not names:
        return ()
    with posterior._parameters.running(0), torch.no_grad():
        a, b = (run(posterior._model, each, draw) for each in (real.description.sample, data))
    return tuple(name for name in names if torch.equal(a[name]["value"], b[name]["value"]))


def _equal(a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> bool:
    return all(torch.equal(value, b[name]) for name, value in a.items())
