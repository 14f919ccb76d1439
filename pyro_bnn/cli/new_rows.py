"""Read the rows to predict as the fitted ones were read."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from .numerals import Numbers
from .schema import Feature, Schema, read_column
from .sheet import Sheet, TableError, listed, on_lines, quoted, read_sheet
from .table import require_size


class NewRows(NamedTuple):
    cells: pd.DataFrame
    """The table, with the numbers that were read in their plain form."""
    x: np.ndarray
    problems: pd.Series
    """Why each row cannot be predicted; empty where it can."""
    notes: list[str]


def read_new_rows(path: Path, schema: Schema, decimal: str | None) -> NewRows:
    sheet = read_sheet(path, [feature.name for feature in schema.features])
    if absent := [each.name for each in schema.features if sheet.match(each.name) is None]:
        raise TableError(
            f"the fit needs the column{'s' * (len(absent) > 1)} {listed(absent)}, but {path} has "
            f"only {listed(sheet.cells.columns)}"
        )
    require_size(len(sheet.cells), schema)
    numbers = Numbers(sheet, decimal, expect_comma=schema.decimal_comma)
    cells, parts = sheet.cells.copy(), []
    problems = pd.Series("", cells.index, dtype=object)
    for feature in schema.features:
        name = sheet.find(feature.name)
        values = _read(numbers, name, feature)
        parts.append(feature.encode(values))
        found = _problems(sheet, name, feature, values, np.isnan(parts[-1]).any(1))
        problems[found.index] += "; " + found
        if feature.kind == "number":
            cells[name] = values.convert_dtypes()
    with suppress(TableError):  # The target is only there to be set beside its prediction.
        if schema.classes is None and (target := sheet.match(schema.target)):
            cells[target] = read_column(numbers, target, "number", "")[0].convert_dtypes()
    problems = problems.str.removeprefix("; ")
    if (problems != "").all():
        raise TableError(f"no row can be predicted; on line {cells.index[0]}, {problems.iloc[0]}")
    return NewRows(cells, np.hstack(parts), problems, sheet.notes)


def _read(numbers: Numbers, name: str, feature: Feature) -> pd.Series:
    values, unit = read_column(numbers, name, feature.kind, "correct it, or empty the cell")
    if unit != feature.unit:
        fitted = f"were in {feature.unit!r}" if feature.unit else "had no unit"
        numbers.sheet.refuse(
            name, values.notna(), f"is not like the fitted numbers, which {fitted}"
        )
    return values


def _problems(
    sheet: Sheet, name: str, feature: Feature, values: pd.Series, is_unknown: np.ndarray
) -> pd.Series:
    """The reason for each row that the fit knows nothing about. No guess would be honest."""
    gaps, unseen = values.index[values.isna()], values[is_unknown].dropna()
    if len(gaps):
        outcome = "filled in as for the fit" if feature.allows_missing else "left unpredicted"
        sheet.notes.append(f"{name!r} is missing on {on_lines(gaps)}: {outcome}")
    if len(unseen):
        sheet.notes.append(
            f"{name!r} has categories that the fit never saw ({listed(unseen.unique(), 5)}) on "
            f"{on_lines(unseen.index)}: left unpredicted"
        )
    reasons = [
        f"{name} is missing" if pd.isna(value) else f"the fit never saw the {name} {quoted(value)}"
        for value in values[is_unknown]
    ]
    return pd.Series(reasons, values.index[is_unknown], dtype=object)
