"""Score posteriors side by side, and against a reference."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import pandas as pd

from ..posterior.base import Posterior
from ..posterior.estimate import Estimate
from ..runtime import progress_bar
from .blank import Blank
from .columns import Column, columns_of
from .files import as_csv, as_png, write_files
from .fit import Fit
from .reading import Reading
from .study import Study, Truth
from .text import render

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Comparison:
    """What `compare` returns. Print it for the table and its reading; a notebook adds the plots."""

    def __init__(self, study: Study, table: pd.DataFrame, notes: dict[str, dict[str, str]]) -> None:
        self._study, self._table, self._notes = study, table, notes
        self._reading = Reading(study, table)

    @property
    def table(self) -> pd.DataFrame:
        """A row a posterior. Each estimate is followed by its `_se`, and a blank is NaN."""
        return self._table.copy()

    @property
    def notes(self) -> dict[str, dict[str, str]]:
        """The reason for each blank cell, as `notes[row][column]`."""
        return {name: dict(reasons) for name, reasons in self._notes.items()}

    @property
    def reference(self) -> str | None:
        """The name of the row that the others are measured against."""
        return None if self._study.reference is None else self._study.reference.name

    def __repr__(self) -> str:
        return render(self._reading, self._notes)

    def _repr_html_(self) -> str:
        return self._html(whole_page=False)

    @overload
    def plot(self, kind: None = None) -> "dict[str, Figure]": ...

    @overload
    def plot(self, kind: str) -> "Figure": ...

    def plot(self, kind: str | None = None) -> "Figure | dict[str, Figure]":
        """One kind of plot, or a dict of all that apply. The figures are unknown to pyplot."""
        from .plots import draw, draw_all

        if kind is None:
            return dict(draw_all(self._study, self._table))
        return draw(kind, self._study, self._table)

    def save(
        self, folder: str | PathLike[str], *, title: str | None = None, notes: Iterable[str] = ()
    ) -> list[Path]:
        """Write `table.csv`, `table.txt`, a PNG for each plot and `report.html`; return the paths.

        Args:
            title: The heading of the report, which is one page that needs no other file.
            notes: Lines for the report about the data or the model.
        """
        lines = [notes] if isinstance(notes, str) else list(notes)

        def files() -> Iterator[tuple[str, bytes]]:
            yield "table.csv", as_csv(self._table.reset_index())
            yield "table.txt", f"{self}\n".encode()
            yield from ((f"{kind}.png", picture) for kind, picture in self._pictures.items())
            yield "report.html", self._html(whole_page=True, title=title, notes=lines).encode()

        return write_files(folder, files())

    @staticmethod
    def file_names() -> list[str]:
        """Every name that `save` may write to."""
        from .plots import PLOTS

        return ["table.csv", "table.txt", *(f"{kind}.png" for kind in PLOTS), "report.html"]

    @cached_property
    def _pictures(self) -> dict[str, bytes]:
        from .plots import draw_all

        return {kind: as_png(figure) for kind, figure in draw_all(self._study, self._table)}

    def _html(self, **options: Any) -> str:
        from . import report

        return report.render(self._reading, self._notes, self._pictures, **options)


def compare(
    posteriors: Mapping[str, Posterior],
    *,
    test: Any = None,
    ood: Any = None,
    reference: str | Posterior | None = None,
    sites: Iterable[str] = (),
    truth: Truth | None = None,
    anneal: bool | None = None,
    draws: int | None = None,
    seed: int | None = None,
    progress: bool | None = None,
    input_names: Sequence[str] | None = None,
    target_name: str | None = None,
) -> Comparison:
    """A table and plots of how well each posterior does, and how far it is from the reference.

    A cell that cannot be trusted or computed is blank, with its reason in `notes`.

    Args:
        posteriors: A dict from name to posterior.
        test: Held-out rows, as `(x, y)` or a `DataLoader`.
        ood: For a classifier, inputs from outside the training distribution, with no targets.
            They add the AUROC of telling them from the test rows by their entropy.
        reference: A name or a posterior. By default the NUTS fit; of several, the first that
            converged. Nothing is measured against one that has not converged.
        sites: Sites whose means and spreads are measured against the reference's, and plotted.
        truth: A `singular.Problem`. Its `true_log_prob` adds the normalised free energy and the
            generalisation error.
        anneal: Whether to estimate the true free energy of a NUTS fit, and so each guide's
            variational gap. By default, where rows times latent values are at most 50,000.
        draws: How many draws each estimate uses; by default as for `Posterior.predict`.
        input_names: The names of the input columns, for plots.
        target_name: The name of the target, for plots.
    """
    study = Study(
        posteriors,
        test=test,
        ood=ood,
        reference=reference,
        sites=sites,
        truth=truth,
        anneal=anneal,
        draws=draws,
        seed=seed,
        input_names=input_names,
        target_name=target_name,
    )
    columns = list(columns_of(study))
    rows: dict[str, dict[str, float]] = {fit.name: {} for fit in study.fits}
    notes: dict[str, dict[str, str]] = {fit.name: {} for fit in study.fits}
    with progress_bar("compare", len(columns) * len(study.fits), progress) as bar:
        for column in columns:
            for fit in study.fits:
                try:
                    estimate = _estimate(column, study, fit)
                except Blank as reason:
                    estimate, notes[fit.name][column.name] = Estimate(np.nan, np.nan), str(reason)
                rows[fit.name][column.name] = estimate.value
                if column.has_error:
                    rows[fit.name][f"{column.name}_se"] = estimate.stderr
                bar.update()
    table = pd.DataFrame.from_dict(rows, orient="index", dtype=float).rename_axis("posterior")
    return Comparison(study, table, notes)


def _estimate(column: Column, study: Study, fit: Fit) -> Estimate:
    with np.errstate(all="ignore"):
        found = column.cell(study, fit)
    estimate = found if isinstance(found, Estimate) else Estimate(found, np.nan)
    if np.isnan(estimate.value):
        raise Blank("the result is not a number")
    return estimate
