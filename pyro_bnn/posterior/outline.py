"""What a posterior knows of the rows that it was fitted to, and keeps once they are gone."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from ..model.dataset import Dataset, Hidden
from .new_rows import choose_site

Columns = tuple[tuple[str | int, ...], ...]


@dataclass(frozen=True, kw_only=True)
class Outline:
    hidden: Hidden
    columns: Columns
    """The column names of each data frame among the inputs."""
    outputs: dict[str, int | None]
    """The observed sites, with the axis of their rows."""
    row_latents: dict[str, int]
    """The same for the latent sites that have rows."""
    derived: tuple[str, ...]
    """The deterministic sites without rows that `example` gives the right values."""
    example: Dataset | None
    """The fitted rows, or after loading, what the file has in their place."""
    is_made_up: bool = False
    """Whether `example` is not the fitted rows."""
    summary: dict[str, Any] | None = None
    """After loading, what the fitted rows are recognised by."""

    @classmethod
    def of(cls, dataset: Dataset) -> "Outline":
        description, data = dataset.description, dataset.data
        axes = description.rows.site_axes
        return cls(
            hidden=Hidden(data.targets, data.arity),
            columns=plain_columns(data.columns),
            outputs={name: axes.get(name) for name in description.of_kind("observed")},
            row_latents={name: axes[name] for name in description.row_latents},
            derived=tuple(sorted(description.of_kind("deterministic").keys() - axes.keys())),
            example=dataset,
        )

    def choose_site(self, site: str | None) -> str:
        if self.example is not None:
            return choose_site(self.example, site)
        if site is None and len(self.outputs) != 1:
            raise ValueError(f"choose the site with site=; the model observes {list(self.outputs)}")
        return site or next(iter(self.outputs))


def plain_columns(frames: Iterable[Iterable[Any]]) -> Columns:
    """Column names in a form that JSON keeps."""
    return tuple(
        tuple(int(name) if isinstance(name, Integral) else str(name) for name in frame)
        for frame in frames
    )
