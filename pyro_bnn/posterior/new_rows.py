"""The rows of a prediction: loaded without their targets, and again with them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import pyro
import torch
from torch.utils.data import DataLoader

from ..model.dataset import Dataset, Hidden
from ..model.parameters import Parameters


class Rows(NamedTuple):
    dataset: Dataset
    parameters: Parameters


class _Loaded(Protocol):
    @property
    def dataset(self) -> Dataset: ...


Loaded = TypeVar("Loaded", bound=_Loaded)


@dataclass
class NewRows(Generic[Loaded]):
    load: Callable[..., Loaded]
    """`load(model, x, y, hidden=)`."""
    model: Callable[..., Any]
    hidden: Hidden
    x: Any
    wanted: str | None
    """The site that the user asked for."""

    @cached_property
    def loaded(self) -> Loaded:
        try:
            return self.load(self.model, self.x, None, hidden=self.hidden)
        except (AttributeError, TypeError) as error:
            error.add_note("In a prediction, the model is called with None for its targets.")
            raise

    @cached_property
    def site(self) -> str:
        description = self.loaded.dataset.description
        name = choose_site(self.loaded.dataset, self.wanted)
        fixed = description.sites[name].kind == "observed" and description.sites[name].has_value
        if fixed and self.x is not None and description.rows.entangled is not None:
            raise ValueError(
                f"the model fixes the value of {name!r}; pass it as y to the fit instead"
            )
        return name

    def with_targets(self, y: Any) -> Loaded:
        if isinstance(self.x, DataLoader):
            if y is not self.x:
                raise TypeError("for a DataLoader's rows, pass the same loader in place of y")
            return self.load(self.model, self.x, None)
        if len(self.hidden.targets) > 1 and not isinstance(y, Mapping):
            value = torch.as_tensor(y).to(self.loaded.dataset.description.sites[self.site].typical)
            model = pyro.condition(self.model, {self.site: value})
            return self.load(model, self.x, None, hidden=self.hidden)
        return self.load(self.model, self.x, y, hidden=self.hidden)


def choose_site(dataset: Dataset, site: str | None) -> str:
    description = dataset.description
    if site is not None:
        description.require_sites([site])
        return site
    observed = list(description.of_kind("observed"))
    names = [name for name in observed if name in description.rows.site_axes] or observed
    if len(names) != 1:
        options = list(description.of_kind("observed", "deterministic"))
        raise ValueError(f"choose the site to predict with site=; the model has {options}")
    return names[0]
