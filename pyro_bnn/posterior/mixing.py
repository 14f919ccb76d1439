"""Several models' evaluations as one, and what the models must agree on for that."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NoReturn

import torch

from ..model.dataset import Dataset
from ..model.description import Description
from .evaluation import Evaluation, Read
from .outputs import MANY_CLASSES
from .vectorise import Tensors


@dataclass(frozen=True)
class _Mixture(Evaluation):
    """For each block of rows, the draws of one part after another, each in its own model."""

    def blocks(self, read: Read, row_cost: int = 0) -> Iterator[Iterator[Tensors]]:
        parts = (replace(part, copies=self.copies) for part in self.parts)
        for block in zip(*(part.blocks(read, row_cost) for part in parts), strict=True):
            yield chain.from_iterable(block)


def mixed(evaluations: Sequence[Evaluation]) -> Evaluation:
    common = common_description(
        {index: each.dataset.description for index, each in enumerate(evaluations)}
    )
    parts = [p for e in evaluations for p in (e.parts if isinstance(e, _Mixture) else [e])]
    descriptions = [part.dataset.description for part in parts]
    reasons = [
        each.rows.entangled if part.new_rows else each.obstacle
        for part, each in zip(parts, descriptions, strict=True)
    ]
    entangled = next(filter(None, reasons), None)
    cost = max(each.row_cost for each in descriptions)

    def aligned(dataset: Dataset, description: Description) -> Dataset:
        """All parts must cut the rows into the same blocks."""
        rows = replace(description.rows, entangled=entangled)
        return replace(dataset, description=replace(description, rows=rows, row_cost=cost))

    parts = [replace(p, dataset=aligned(p.dataset, p.dataset.description)) for p in parts]
    first = parts[0]
    return _Mixture(
        aligned(first.dataset, common),
        first.parameters,
        no_single_model,
        sum(part.count for part in parts),
        first.seed,
        first.new_rows,
        parts=tuple(parts),
    )


def common_description(descriptions: Mapping[int, Description]) -> Description:
    """The first member's, with the sites that all have. They must agree on what they observe."""
    (start, first), *others = descriptions.items()
    sites, expected = dict(first.sites), _outlines(first)
    for index, other in others:
        found = _outlines(other)
        for name in {**first.of_kind("observed"), **other.of_kind("observed")}:
            if found.get(name) != expected.get(name):
                raise ValueError(
                    f"the members disagree on the site {name!r}: in member {start} it is "
                    f"{expected.get(name, 'missing')}, and in member {index} "
                    f"{found.get(name, 'missing')}"
                )
        sites = {
            name: site
            if site.family is other.sites[name].family or _is_classes(site.family)
            else replace(site, family=torch.distributions.Distribution)
            for name, site in sites.items()
            if found.get(name) == expected[name]
        }
    return replace(first, sites=sites)


def _outlines(description: Description) -> dict[str, str]:
    """All that must agree, in words, for the draws of a site to be mixed."""
    outlines = {}
    for name, site in description.sites.items():
        axis = description.rows.site_axes.get(name)
        sizes = ["rows" if i == axis else str(size) for i, size in enumerate(site.typical.shape)]
        kind = "continuous" if site.is_continuous else "discrete"
        if _is_classes(site.family):
            support = getattr(site.support, "base_constraint", site.support)
            kind = "binary" if issubclass(site.family, torch.distributions.Bernoulli) else "one-hot"
            if hasattr(support, "upper_bound"):
                kind = f"one of {int(support.upper_bound) + 1} classes"
        outlines[name] = f"{site.kind}, {kind}, of shape ({', '.join(sizes)})"
    return outlines


def _is_classes(family: type) -> bool:
    return issubclass(family, MANY_CLASSES | torch.distributions.Bernoulli)


def no_single_model(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("an ensemble has a model for each member; apply this to each of its members")
