"""What a sweep returns."""

import math
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, overload

import pandas as pd

from ...diagnostics.files import as_csv, as_png, write_files
from .slopes import LEVEL, error_line, free_energy_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LINES = {"lambda_vfe": free_energy_line, "lambda_vge": error_line}


class Sweep:
    """Every cell of a sweep, and the learning coefficients that they give."""

    def __init__(self, table: pd.DataFrame, thresholds: Mapping[str, float | None]) -> None:
        self._table, self._thresholds = table, dict(thresholds)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each problem, method, n and seed. A blank is NaN, with its reason in `note`."""
        return self._table.copy()

    @property
    def coefficients(self) -> pd.DataFrame:
        """A row for each problem and method: `rlct`, `lambda_vfe` and `lambda_vge`.

        Each slope has a 95% interval, from its `_low` to its `_high`.
        """
        rows = []
        for (problem, method), cells in self._table.groupby(["problem", "method"], sort=False):
            rlct = self._thresholds[problem]
            row = {"problem": problem, "method": method, "rlct": math.nan if rlct is None else rlct}
            for name, fit in _LINES.items():
                line = fit(cells)
                row |= {name: line.slope, f"{name}_low": line.low, f"{name}_high": line.high}
            rows.append(row)
        return pd.DataFrame(rows)

    def __repr__(self) -> str:
        found = self.coefficients
        shown = found[["problem", "method"]].assign(rlct=found["rlct"].map(_number))
        for name in _LINES:
            columns = found[[name, f"{name}_low", f"{name}_high"]].to_numpy()
            shown[name] = [_with_interval(*row) for row in columns]
        lines = [shown.to_string(index=False), "", f"Intervals are {LEVEL:.0%}."]
        noted = self._table[self._table["note"] != ""]
        for (problem, method), cells in noted.groupby(["problem", "method"], sort=False):
            first = cells.iloc[0]
            lines.append(
                f"{method} on {problem} has a note in {len(cells)} cells, such as at "
                f"n = {first['n']}, seed {first['seed']}: {first['note']}"
            )
        if self._table[["normalised_free_energy", "generalisation_error"]].isna().all(axis=None):
            lines.append("The coefficients need a problem with a true_log_prob.")
        return "\n".join(lines)

    @overload
    def plot(self, kind: None = None) -> "dict[str, Figure]": ...

    @overload
    def plot(self, kind: str) -> "Figure": ...

    def plot(self, kind: str | None = None) -> "Figure | dict[str, Figure]":
        """`"coefficients"` or `"scaling"`, or a dict of both. The figures are unknown to pyplot."""
        from .plots import PLOTS

        if kind is None:
            return {name: self.plot(name) for name in PLOTS}
        if kind not in PLOTS:
            raise ValueError(f"kind must be one of {list(PLOTS)}, not {kind!r}")
        return PLOTS[kind](self._table, self.coefficients)

    def save(self, folder: str | PathLike[str]) -> list[Path]:
        """Write `table.csv`, `coefficients.csv` and a PNG for each plot, and return their paths."""

        def contents() -> Iterator[bytes]:
            yield from map(as_csv, (self._table, self.coefficients))
            yield from map(as_png, self.plot().values())

        return write_files(folder, zip(self.file_names(), contents(), strict=True))

    @staticmethod
    def file_names() -> list[str]:
        """The names that `save` writes to."""
        from .plots import PLOTS

        return ["table.csv", "coefficients.csv", *(f"{kind}.png" for kind in PLOTS)]


def _number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.2f}"


def _with_interval(value: float, low: float, high: float) -> str:
    return _number(value) + ("" if math.isnan(low) else f" ({low:.2f} to {high:.2f})")
