"""Read a CSV file into numbers, and say what was made of it."""

import csv
import difflib
import io
import unicodedata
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
    notes: list[str] = []
    cells, separator = _read_cells(path, notes)
    if target is None:
        raise TableError(f"choose the column to predict with --target: {', '.join(cells.columns)}")
    target = _find_column(cells, target)
    cells = cells.drop(columns=list({_find_column(cells, name) for name in drop} - {target}))
    if len(cells) < MIN_ROWS or len(cells.columns) < 2:
        raise TableError(
            f"{path} needs at least {MIN_ROWS} rows and two columns, but has {len(cells)} and "
            f"{len(cells.columns)}"
        )
    columns = {name: _parse(cells[name], separator) for name in cells.columns}
    y, classes = _encode_target(columns.pop(target), task, notes)
    inputs = pd.concat([_encode_input(column, notes) for column in columns.values()], axis=1)
    return Table(inputs.to_numpy(float), y, list(inputs.columns), target, classes, notes)


def _read_cells(path: Path, notes: list[str]) -> tuple[pd.DataFrame, str]:
    """The cells as text under the header, indexed by line, without empty rows and columns."""
    rows = {}
    try:
        text = unicodedata.normalize("NFKC", path.read_text(encoding="utf-8-sig"))
        lines = [line for line in text.splitlines() if line.strip()]
        # The comma comes last, since beside another separator it marks decimals.
        usual = (mark for mark in ";\t|" if 2 * sum(mark in line for line in lines) > len(lines))
        separator = next(usual, ",")
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        for row in reader:
            rows[reader.line_num] = {column: cell.strip() for column, cell in enumerate(row)}
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        raise TableError(f"cannot read {path} as a UTF-8 CSV file: {error}") from None
    cells = pd.DataFrame(list(rows.values()), list(rows)).fillna("")
    filled = cells != ""
    cells = cells.loc[filled.any(axis=1), filled.any(axis=0)]
    if cells.empty:
        raise TableError(f"{path} is empty")
    return _under_header(cells, notes), separator


def _under_header(cells: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    # A title is narrower than the rows. The header is not, though it may leave an index unnamed.
    widths = (cells.iloc[:, 1:] != "").sum(axis=1)
    line = (widths >= widths.mode().max()).idxmax()
    names, body = cells.loc[line], cells.loc[line + 1 :]
    if pd.to_numeric(names, errors="coerce").notna().all() or not names.iloc[1:].all():
        raise TableError(f"line {line} should be the header, with a name for each column")
    if names.duplicated().any():
        raise TableError(f"line {line} names two columns {names[names.duplicated()].iloc[0]!r}")
    if line != cells.index[0]:
        notes.append(f"line {line} is read as the header, and the lines above it are skipped")
    body = body.set_axis(list(names), axis=1)
    for name in names:
        if not name or (len(body) and not body[name].any()):
            notes.append(f"the {f'empty column {name!r}' if name else 'unnamed index'} is left out")
            body = body.drop(columns=name)
    return body


def _find_column(cells: pd.DataFrame, wanted: str) -> str:
    names = list(cells.columns)
    alike = [name for name in names if name.casefold() == wanted.strip().casefold()]
    if wanted in names or len(alike) == 1:
        return wanted if wanted in names else alike[0]
    nearest = ", ".join(difflib.get_close_matches(wanted, names, cutoff=0))
    raise TableError(f"the header has no column {wanted!r}; the nearest are {nearest}")


def _parse(cells: pd.Series, separator: str) -> pd.Series:
    """The column as numbers if it is meant as numbers, else as text with one spelling a value."""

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
    spellings = cells.groupby(cells.str.casefold().str.rstrip("."))
    return spellings.transform(lambda same: same.mode().iloc[0])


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
    categories = ", ".join(map(repr, sorted(column.unique())))
    notes.append(f"{column.name!r} holds text, and is read as the categories {categories}")
    return pd.get_dummies(column, prefix=column.name, prefix_sep=" = ")


def _require_few(column: pd.Series, remedy: str) -> None:
    if column.nunique() > min(MAX_CATEGORIES, len(column) // 2):
        raise TableError(
            f"the column {column.name!r} has {column.nunique()} different values in "
            f"{len(column)} rows, too many for categories; {remedy}"
        )
