"""Read a CSV file into numbers, and say what was made of it."""

import csv
import difflib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import pandas as pd

MIN_ROWS = 10
MAX_CATEGORIES = 50
MAX_NUMERIC_CLASSES = 10
_MISSING = {"", "na", "n/a", "nan", "null", "#n/a", "?"}


class TableError(click.ClickException):
    """The file cannot be read as it is."""


@dataclass(frozen=True)
class Table:
    x: np.ndarray
    y: np.ndarray
    """Numbers, or positions in `classes`."""
    input_names: list[str]
    target_name: str
    classes: list[str] | None
    notes: list[str]
    """Each choice that was made for the user."""


def read_table(path: Path, target: str | None, task: str | None, drop: Sequence[str]) -> Table:
    cells, separator = _read_cells(path)
    if target is None:
        raise TableError(f"choose the column to predict with --target: {', '.join(cells.columns)}")
    target = _find_column(cells, target)
    cells = cells.drop(columns=[_find_column(cells, name) for name in drop if name != target])
    if len(cells) < MIN_ROWS or len(cells.columns) < 2:
        raise TableError(
            f"{path} needs at least {MIN_ROWS} rows and two columns, but has {len(cells)} and "
            f"{len(cells.columns)}"
        )
    columns = {name: _parse(cells[name], separator) for name in cells.columns}
    notes: list[str] = []
    y, classes = _encode_target(columns.pop(target), task, notes)
    inputs = pd.concat([_encode_input(column, notes) for column in columns.values()], axis=1)
    return Table(inputs.to_numpy(float), y, list(inputs.columns), target, classes, notes)


def _read_cells(path: Path) -> tuple[pd.DataFrame, str]:
    """The cells as text under the header, indexed by line, without empty rows and columns."""
    lines = {}
    try:
        text = path.read_text(encoding="utf-8-sig")
        # The header is the one line that cannot hold a decimal comma.
        header = next((line for line in text.splitlines() if line.strip(',;\t|" ')), "")
        separator = max(",;\t|", key=header.count)
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        for row in reader:
            lines[reader.line_num] = [cell.strip() for cell in row]
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        raise TableError(f"cannot read {path} as a UTF-8 CSV file: {error}") from None
    cells = pd.DataFrame(lines.values(), index=list(lines)).fillna("")
    filled = cells != ""
    cells = cells.loc[filled.any(axis=1), filled.any(axis=0)]
    if cells.empty:
        raise TableError(f"{path} is empty")
    names, line = cells.iloc[0], cells.index[0]
    unnamed = [str(column + 1) for column, name in names.items() if not name]
    if unnamed:
        raise TableError(
            f"line {line} should be the header, but gives no name to column {', '.join(unnamed)}; "
            "remove any title above the header, and any index column"
        )
    if names.duplicated().any():
        raise TableError(f"line {line} names two columns {names[names.duplicated()].iloc[0]!r}")
    return cells.iloc[1:].set_axis(list(names), axis=1), separator


def _find_column(cells: pd.DataFrame, wanted: str) -> str:
    names = list(cells.columns)
    alike = [name for name in names if name.casefold() == wanted.strip().casefold()]
    if wanted in names or len(alike) == 1:
        return wanted if wanted in names else alike[0]
    nearest = ", ".join(difflib.get_close_matches(wanted, names, cutoff=0))
    raise TableError(f"the header has no column {wanted!r}; the nearest are {nearest}")


def _parse(cells: pd.Series, separator: str) -> pd.Series:
    """The column as numbers if it is meant as numbers, else as text."""

    def refuse(faulty: pd.Series, problem: str) -> None:
        if faulty.any():
            line = faulty.idxmax()
            raise TableError(f"line {line}, column {cells.name!r}: {cells[line]!r} {problem}")

    refuse(cells.str.lower().isin(_MISSING), "is missing; fill it in, or remove the row or column")
    text = cells.str.replace("\N{MINUS SIGN}", "-")
    if separator == ";" and text.str.contains(",").any() and not text.str.contains(r"\.").any():
        text = text.str.replace(",", ".")
    numbers = pd.to_numeric(text, errors="coerce").astype(float)
    if np.isfinite(numbers).all():
        return numbers
    if text.str.fullmatch(r"\W*\d[\d\W]*").mean() > 0.5 or numbers.notna().mean() > 0.5:
        refuse(~np.isfinite(numbers), "is not a plain number; write it so, or --drop the column")
    return cells


def _encode_target(
    column: pd.Series, task: str | None, notes: list[str]
) -> tuple[np.ndarray, list[str] | None]:
    values, numeric = sorted(column.unique()), column.dtype == float
    if len(values) < 2:
        raise TableError(f"the target {column.name!r} is the same in every row")
    if task == "regression" and not numeric:
        raise TableError(f"the target {column.name!r} holds text, so it cannot be regressed on")
    few_whole = numeric and len(values) <= MAX_NUMERIC_CLASSES and (column % 1 == 0).all()
    if task == "regression" or (task is None and numeric and not few_whole):
        return column.to_numpy(), None
    _require_few(column, "choose another target")
    classes = [f"{value:g}" if numeric else value for value in values]
    hint = " (--task regression reads it as a number)" if numeric and task is None else ""
    notes.append(f"{column.name!r} is read as the classes {', '.join(classes)}{hint}")
    return pd.Index(values).get_indexer(column), classes


def _encode_input(column: pd.Series, notes: list[str]) -> pd.DataFrame:
    if column.dtype == float:
        return column.to_frame()
    _require_few(column, "leave it out with --drop")
    notes.append(f"{column.name!r} holds text, and is read as {column.nunique()} categories")
    return pd.get_dummies(column, prefix=column.name, prefix_sep=" = ")


def _require_few(column: pd.Series, remedy: str) -> None:
    if column.nunique() > min(MAX_CATEGORIES, len(column) // 2):
        raise TableError(
            f"the column {column.name!r} has {column.nunique()} different values in "
            f"{len(column)} rows, too many for categories; {remedy}"
        )
