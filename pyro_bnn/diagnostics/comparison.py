"""Score posteriors side by side, and against a reference."""

from collections.abc import Iterable, Mapping, Sequence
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
from .fit import Fit
from .study import Study, Truth
from .text import inert, render

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Comparison:
    """What `compare` returns. Print it for a readable table."""

    def __init__(self, study: Study, table: pd.DataFrame, notes: dict[str, dict[str, str]]) -> None:
        self._study, self._table, self._notes = study, table, notes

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
        return render(self._study, self._table, self._notes)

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

    def save(self, folder: str | PathLike[str]) -> list[Path]:
        """Write `table.csv`, `table.txt` and a PNG for each plot, and return their paths."""
        from .plots import draw_all

        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / "table.csv", folder / "table.txt"]
        self._table.rename(index=inert).to_csv(paths[0])
        paths[1].write_text(f"{self}\n", encoding="utf-8")
        for kind, figure in draw_all(self._study, self._table):
            paths.append(folder / f"{kind}.png")
            figure.savefig(paths[-1], dpi=130)
        return paths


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
