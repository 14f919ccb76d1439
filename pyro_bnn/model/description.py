"""What a model is on given data: its sites, its rows, and where to start a fit."""

import difflib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributions import constraints

from ..distributions.tools import same_but_for_ones
from .data import Data
from .rows import Rows
from .sites import Message, is_partly_masked

BLOCK_ELEMENTS = 2**22
"""Rows and draws are evaluated in blocks whose largest tensor has about this many elements."""

Kind = Literal["latent", "observed", "factor", "deterministic"]


@dataclass(frozen=True)
class Site:
    """A sample statement of a model."""

    name: str
    kind: Kind
    typical: Tensor
    """A value from the middle of the prior. It has the site's shape, type and device."""
    start: Tensor
    """Where to start a fit: a network's own weights, or else `typical`."""
    has_value: bool
    """Whether the data give it a value. In a prediction an observed site has none."""
    partly_masked: bool
    family: type
    """The class of each element's distribution, for an observed site."""
    support: constraints.Constraint
    event_dim: int
    plates: tuple[Any, ...]

    @property
    def is_continuous(self) -> bool:
        return not self.support.is_discrete

    def __deepcopy__(self, memo: dict[int, Any]) -> "Site":
        return self  # It never changes, and may be as large as the network.


@dataclass(frozen=True)
class Description:
    """A model with data. Make one with `describe`, inside `Parameters.running`."""

    model: Callable[..., Any]
    sample: Data
    """The rows that `sites` were read from: all of them, unless they are many and separable."""
    sites: dict[str, Site]
    rows: Rows
    row_cost: int
    """The elements that one row adds to the model's largest tensor."""
    subsampled: tuple[str, ...]

    def of_kind(self, *kinds: Kind) -> dict[str, Site]:
        return {name: site for name, site in self.sites.items() if site.kind in kinds}

    @property
    def latents(self) -> dict[str, Site]:
        return self.of_kind("latent")

    @property
    def typical(self) -> dict[str, Tensor]:
        """A value of each latent site from the middle of its prior."""
        return {name: site.typical for name, site in self.latents.items()}

    @property
    def row_latents(self) -> list[str]:
        return [name for name in self.latents if name in self.rows.site_axes]

    @property
    def scored_axes(self) -> dict[str, int]:
        """The sites that make up each row's likelihood, with the axis of their rows."""
        scored = self.of_kind("observed", "factor")
        return {name: axis for name, axis in self.rows.site_axes.items() if name in scored}

    @property
    def size(self) -> int:
        """The number of latent values."""
        return sum(site.typical.numel() for site in self.latents.values())

    @property
    def obstacle(self) -> str | None:
        """Why the rows must stay together in a fit, or None."""
        if self.rows.entangled is None and self.row_latents:
            return f"the site {self.row_latents[0]!r} has a latent value for each row"
        return self.rows.entangled

    def require_every_row(self) -> None:
        if self.subsampled:
            raise ValueError(
                f"the plate {self.subsampled[0]!r} subsamples, but NUTS, free energies and "
                "predictions need every row; make it a full plate, and give svi a batch_size="
            )

    def require_continuous(self, method: str) -> None:
        if not self.latents:
            raise ValueError(f"the model has no latent site for {method} to fit")
        for name, site in self.latents.items():
            if not site.is_continuous:
                raise ValueError(
                    f"{method} needs continuous latent sites, but {name!r} is discrete. If it is "
                    "the observed site, pass y"
                )

    def require_targets(self) -> None:
        if not self.of_kind("observed", "factor"):
            raise ValueError("no site of the model is observed: pass the targets as y")

    def require_values(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self.sites or not self.sites[name].has_value:
                raise ValueError(f"y holds no value for the site {name!r}")

    def require_sites(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self.sites:
                nearest = difflib.get_close_matches(name, list(self.sites), cutoff=0)
                raise ValueError(f"the model has no site {name!r}; nearest are {nearest}")

    def require_densities(self, masked_in_guide: Collection[str] = ()) -> None:
        for name, site in self.latents.items():
            if site.partly_masked and name not in masked_in_guide:
                raise ValueError(
                    f"the latent site {name!r} is masked in part, so those values have no density. "
                    "For missing targets, put poutine.mask around the site in place of obs_mask"
                )

    def require_covered_by(self, drawn: Mapping[str, Message], *, enumerating: bool) -> None:
        """Refuse a guide whose sites `drawn` are not the model's latent sites."""
        self.require_densities([name for name, msg in drawn.items() if is_partly_masked(msg)])
        for name, msg in drawn.items():
            if not (msg["is_observed"] or msg["infer"].get("is_auxiliary") or name in self.latents):
                raise ValueError(f"the guide draws {name!r}, which is no latent site of the model")
        for name, site in self.latents.items():
            summable = name in self.row_latents and not site.is_continuous
            if name not in drawn and not (summable and enumerating):
                hint = "; to sum it out, pass loss=TraceEnum_ELBO()" if summable else ""
                raise ValueError(f"the guide does not draw the model's latent site {name!r}{hint}")
            if name in drawn and drawn[name]["value"].shape != site.typical.shape:
                raise ValueError(
                    f"the guide draws {name!r} in shape {tuple(drawn[name]['value'].shape)}, but "
                    f"the model's site has shape {tuple(site.typical.shape)}"
                )

    def conform(self, draws: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The draws of the latent sites, in their shape and type. Those of rows may be missing."""
        values = {}
        for name, site in self.latents.items():
            if name not in draws:
                if name in self.row_latents:
                    continue
                raise ValueError(
                    f"there are no draws of the site {name!r}, only of {list(draws)}. If that site "
                    "is observed, give the posterior its data=(x, y)"
                )
            given, shape = draws[name], site.typical.shape
            if not same_but_for_ones(given.shape[1:], shape):
                raise ValueError(
                    f"the site {name!r} has shape {tuple(shape)} here, but its draws have shape "
                    f"{tuple(given.shape[1:])}"
                )
            values[name] = given.reshape(len(given), *shape).to(site.typical)
        return values

    def blocks(self, data: Data, row_cost: int = 0) -> Iterator[Data]:
        """The rows in order, in blocks that fit the memory budget at `row_cost` elements a row."""
        size = max(1, BLOCK_ELEMENTS // max(self.row_cost, row_cost))
        count = self.count_rows(data)
        if self.rows.entangled is not None or count <= size:
            yield data
            return
        # Blocks of equal size: a last block of one row would break a model that squeezes.
        for rows in torch.arange(count).tensor_split(math.ceil(count / size)):
            yield data.take(self.rows.input_axes, rows)

    def count_rows(self, data: Data) -> int:
        tensors = data.tensors
        lengths = (tensors[name].shape[axis] for name, axis in self.rows.input_axes.items())
        return next(lengths, self.rows.count)
