"""From a CSV file to the rows to fit: what each column is taken for, told to the user."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from .numerals import Numbers
from .schema import MISSING, Feature, Kind, Schema, category_key, kind_of, read_column
from .sheet import UNNAMED, Sheet, TableError, listed, on_lines, read_sheet

MIN_ROWS = 10
MAX_CATEGORIES = 50
MAX_NUMERIC_CLASSES = 10
MAX_INPUTS = 2000
MAX_VALUES = 50_000_000
"""Rows times inputs."""

_IDENTIFIER = re.compile(r"(?i:(.*[ _.-])?id|index|row|no\.?|#)|.*[a-z](Id|ID)")
_INPUT_REMEDY = "correct it, or name the column in --categorical or --drop"


@dataclass(frozen=True)
class TableOptions:
    target: str | None = None
    task: str | None = None
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    missing: str | None = None
    decimal: str | None = None


@dataclass(frozen=True)
class Table:
    x: np.ndarray
    y: np.ndarray
    """Numbers, or positions in the schema's classes."""
    schema: Schema
    notes: list[str]
    """Each choice that was made for the user."""


@dataclass(frozen=True)
class _Column:
    name: str
    kind: Kind
    values: pd.Series
    unit: str


def read_table(path: Path, options: TableOptions) -> Table:
    sheet = read_sheet(path, [options.target] if options.target else [])
    if options.target is None:
        names = listed(sheet.cells.columns, 50)
        raise TableError(f"choose the column to predict with --target: {names}")
    numbers, name = Numbers(sheet, options.decimal), sheet.find(options.target)
    dropped = {sheet.find(each) for each in options.drop}
    categorical = {sheet.find(each) for each in options.categorical}
    if name in dropped | categorical:
        raise TableError(f"{name!r} is the target, but --drop and --categorical are for inputs")
    _require_rows(path, len(sheet.cells))
    target = _read_target(numbers, name, options.task)
    others = (each for each in sheet.cells.columns if each != name and each not in dropped)
    inputs = [column for n in others if (column := _read_input(numbers, n, n in categorical))]
    kept = _usable_rows(sheet, target, inputs, options.missing)
    _require_rows(path, kept.sum())
    y, classes = _encode_target(sheet, target, target.values[kept], options.task)
    found = [(f, c.values[kept]) for c in inputs if (f := _feature(sheet, c, c.values[kept]))]
    schema = Schema([feature for feature, _ in found], name, classes, numbers.found_comma)
    if not found:
        raise TableError("; ".join([f"no column is left to predict {name!r} from", *sheet.notes]))
    require_size(len(y), schema)
    x = np.hstack([feature.encode(values) for feature, values in found])
    return Table(x, y, schema, sheet.notes)


def require_size(rows: int, schema: Schema) -> None:
    inputs = len(schema.input_names)
    if inputs > MAX_INPUTS or rows * inputs > MAX_VALUES:
        raise TableError(
            f"{rows:,} rows of {inputs:,} inputs, with one for each category, exceed the limit of "
            f"{MAX_INPUTS:,} inputs and {MAX_VALUES:,} values"
        )


def _require_rows(path: Path, rows: int) -> None:
    if rows < MIN_ROWS:
        raise TableError(f"a fit needs at least {MIN_ROWS} rows, but {path} has {rows} to use")


def _read_target(numbers: Numbers, name: str, task: str | None) -> _Column:
    if numbers.sheet.present(name).empty:
        raise TableError(f"the target {name!r} is empty")
    kind = kind_of(numbers, name)
    if kind == "date" and task != "classes":
        raise TableError(f"the target {name!r} holds dates; turn them into numbers first")
    if kind == "category" and task == "regression":
        raise TableError(f"the target {name!r} holds text, so it cannot be regressed on")
    kind = "category" if task == "classes" else kind
    remedy = "correct it, or pass --task classes if the column holds labels"
    return _Column(name, kind, *read_column(numbers, name, kind, remedy))


def _read_input(numbers: Numbers, name: str, is_categorical: bool) -> _Column | None:
    """None for a column that says nothing about new rows."""
    sheet, cells = numbers.sheet, numbers.sheet.present(name)
    count, reason = cells.nunique(), None
    if cells.empty:
        reason = "is empty"
    elif is_categorical:
        return _Column(name, "category", *read_column(numbers, name, "category", ""))
    elif name.startswith(UNNAMED):
        reason = "has no name in the header"
    elif count == len(cells) and _IDENTIFIER.fullmatch(name):
        reason = "looks like an identifier"
    elif (kind := kind_of(numbers, name)) == "category" and _are_too_many(cells):
        reason = f"holds {count:,} different texts in {len(cells):,} rows, too many for categories"
    if reason is not None:
        sheet.notes.append(f"{name!r} {reason}, so it is left out")
        return None
    return _Column(name, kind, *read_column(numbers, name, kind, _INPUT_REMEDY))


def _are_too_many(texts: pd.Series) -> bool:
    return len(set(map(category_key, texts.unique()))) > min(MAX_CATEGORIES, len(texts) // 2)


def _usable_rows(
    sheet: Sheet, target: _Column, inputs: list[_Column], missing: str | None
) -> pd.Series:
    columns = [target] if missing == "fill" else [target, *inputs]
    gaps = pd.DataFrame({column.name: column.values.isna() for column in columns})
    lacking = gaps.any(axis=1)
    if lacking.any() and missing is None:
        line = lacking.idxmax()
        raise TableError(
            f"{sheet.cell(gaps.loc[line].idxmax(), line)} is missing. In all, {lacking.sum():,} of "
            f"{len(gaps):,} rows lack a value in {listed(gaps.columns[gaps.any()])}. Pass "
            "--missing skip to leave those rows out, --missing fill to keep those that have a "
            "target, or --drop a column"
        )
    if lacking.any():
        sheet.notes.append(
            f"left out for lack of a value in {listed(gaps.columns[gaps.any()])}: "
            f"{on_lines(gaps.index[lacking])}"
        )
    return ~lacking


def _encode_target(
    sheet: Sheet, target: _Column, values: pd.Series, task: str | None
) -> tuple[np.ndarray, list[str] | None]:
    name, hint = target.name, ""
    if target.kind == "number":
        are_few = values.nunique() <= min(MAX_NUMERIC_CLASSES, len(values) // 2)
        if task is None and are_few and (values % 1 == 0).all():
            values, hint = values.map("{:z.0f}".format), " (--task regression reads it as a number)"
        elif values.nunique() > 1:
            total = values.iloc[:-1].sum()
            if not are_few and np.isclose(values.iloc[-1], total, rtol=1e-6, atol=0):
                cell = sheet.cell(name, values.index[-1])
                raise TableError(f"{cell} is the sum of the rows above; remove the row of totals")
            return values.to_numpy(float, copy=True), None
    if values.astype(str).map(category_key).nunique() < 2:
        raise TableError(f"the target {name!r} is the same in every row")
    if _are_too_many(values):
        raise TableError(
            f"the target {name!r} has {values.nunique():,} different values in {len(values):,} "
            f"rows, such as {listed(values.unique(), 3)}: too many for classes"
        )
    classes = _categories(sheet, name, values)
    sheet.notes.append(f"the target {name!r} is read as the classes {listed(classes)}{hint}")
    return Feature(name, "category", categories=classes).encode(values).argmax(1), classes


def _feature(sheet: Sheet, column: _Column, values: pd.Series) -> Feature | None:
    name, gaps = column.name, values.index[values.isna()]
    is_text = column.kind == "category"
    categories = _categories(sheet, name, values.fillna(MISSING)) if is_text else []
    if (len(categories) if is_text else values.nunique(dropna=False)) < 2:
        sheet.notes.append(f"{name!r} is the same in every row, so it is left out")
        return None
    if is_text:
        sheet.notes.append(f"{name!r} is read as the categories {listed(categories)}")
    elif column.kind == "date":
        sheet.notes.append(f"{name!r} holds dates, which are read as a number of days")
    fill = float(values.median()) if len(gaps) and not is_text else None
    if len(gaps):
        how = f"the category {MISSING!r}" if is_text else f"its median, {fill:.6g}, and a flag"
        sheet.notes.append(f"{name!r} is missing on {on_lines(gaps)}, and gets {how}")
    return Feature(name, column.kind, column.unit, categories, fill)


def _categories(sheet: Sheet, name: str, texts: pd.Series) -> list[str]:
    """The commonest spelling of each, with whole numbers in their order."""
    spellings: dict[str, list[str]] = {}
    for text in texts.value_counts().index:
        spellings.setdefault(category_key(text), []).append(text)
    if merged := [same for same in spellings.values() if len(same) > 1]:
        sheet.notes.append(f"in {name!r}, spellings such as {listed(merged[0], 3)} count as one")
    order = sorted(spellings, key=lambda key: key.zfill(20) if key.isdigit() else key)
    return [spellings[key][0] for key in order]
