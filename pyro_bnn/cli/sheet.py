"""The cells of a CSV file as text, under its header and by the line that they stand on."""

import csv
import difflib
import io
import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import click
import pandas as pd

MAX_BYTES = 50_000_000
MAX_ROWS = 1_000_000
MAX_COLUMNS = 2000
MAX_CELLS = 10_000_000
UNNAMED = "Unnamed: "
"""With its position, the name of a column that has none. pandas writes the same."""

# The comma loses a tie, since beside another separator it marks decimals.
_SEPARATORS = ";\t|, "
_FIRST_ROWS = 200
_INVISIBLE = re.compile("[\0\x1a\u200b\u200e\u200f\ufeff]")
_TOTAL = re.compile(r"((grand )?totals?|sum|average|mean):?", re.IGNORECASE)
_MISSING = re.compile(
    r"|na|n/a|n\.a\.|nan|null|\?|#(n/a|div/0!|value!|ref!|num!|name\?|null!)", re.IGNORECASE
)


class TableError(click.ClickException):
    """The file cannot be read as it is."""


@dataclass(frozen=True)
class Sheet:
    cells: pd.DataFrame
    separator: str
    notes: list[str]
    """Each choice that was made for the user. Whatever reads the cells adds its own."""

    def match(self, wanted: str) -> str | None:
        """The column of that name, in another letter case if need be."""
        names = list(self.cells.columns)
        alike = [name for name in names if name_key(name) == name_key(wanted)]
        if wanted not in names and len(alike) > 1:
            raise TableError(f"{wanted!r} could be any of the columns {listed(alike)}")
        return wanted if wanted in names else next(iter(alike), None)

    def find(self, wanted: str) -> str:
        if (name := self.match(wanted)) is None:
            nearest = difflib.get_close_matches(wanted, self.cells.columns, cutoff=0)
            raise TableError(
                f"the header has no column {wanted!r}; the nearest are {listed(nearest)}"
            )
        return name

    def present(self, name: str) -> pd.Series:
        """The column without its missing cells."""
        cells = self.cells[name]
        return cells[~cells.isin(list(filter(_MISSING.fullmatch, cells.unique())))]

    def cell(self, name: str, line: int) -> str:
        """How a message names a cell."""
        return f"line {line}, column {name!r}: {quoted(self.cells.at[line, name])}"

    def refuse(self, name: str, faulty: pd.Series, problem: str) -> None:
        """Stop at the first line where `faulty` holds."""
        if faulty.any():
            raise TableError(f"{self.cell(name, faulty.idxmax())} {problem}")


def name_key(text: str) -> str:
    """The same for spellings that differ only in case, spacing or the form of a letter."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def quoted(text: str) -> str:
    return repr(text if len(text) <= 50 else f"{text[:47]}...")


def listed(texts: Collection[str], most: int = 12) -> str:
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(map(quoted, islice(texts, most))) + rest


def on_lines(lines: Collection[int]) -> str:
    rest = f" and {len(lines) - 5:,} more" if len(lines) > 5 else ""
    return f"line{'s' * (len(lines) > 1)} {', '.join(map(str, islice(lines, 5)))}{rest}"


class _Row(NamedTuple):
    line: int
    cells: list[str]
    """Without the empty ones at its end."""
    last_line: int
    width: int
    """With them."""


def read_sheet(path: Path, expected: Collection[str]) -> Sheet:
    """The names of `expected` columns tell the header from a title above it."""
    text, notes = _read_text(path), []
    separator, header = _find_header(path, text, set(map(name_key, expected)))
    if len(header.cells) > MAX_COLUMNS:
        raise TableError(f"{path} has more than the limit of {MAX_COLUMNS:,} columns")
    names = [name or f"{UNNAMED}{place}" for place, name in enumerate(header.cells)]
    if (repeated := pd.Index(names).duplicated()).any():
        raise TableError(f"line {header.line} names two columns {names[repeated.argmax()]!r}")
    most, above, rows, joined, short = min(MAX_ROWS, MAX_CELLS // len(names)), [], {}, [], []
    for line, row, last_line, width in _rows(text, separator):
        if line < header.line:
            above.append(line)
        elif len(row) > len(names):
            raise TableError(
                f"line {line} has {len(row)} cells, but the header on line {header.line} names "
                f"{len(names)}; name every column, and quote any cell that holds {separator!r}"
            )
        elif line > header.line:
            rows[line] = row + [""] * (len(names) - len(row))
            joined += [line] * (last_line > line)
            short += [line] * (width < len(names))
        if len(rows) > most:
            raise TableError(f"{path} has over {most:,} rows, the limit for {len(names)} columns")
    if not rows:
        raise TableError(f"{path} has no rows under its header")
    if above:
        notes.append(f"the header is line {header.line}; left out above it: {on_lines(above)}")
    if joined:
        notes.append(f"a cell in quotes runs on past the end of {on_lines(joined)}")
    cells = pd.DataFrame(list(rows.values()), list(rows), names, dtype=object)
    cells = _without_total(cells, notes)
    if len(lines := cells.index.intersection(short)):
        lack = f"there are fewer cells on {on_lines(lines)} than in the header"
        if separator == " ":  # Spaces cannot show which cell is empty.
            raise TableError(f"{lack}; write NA for each missing one")
        notes.append(f"{lack}; the last ones are taken to be missing")
    return Sheet(cells, separator, notes)


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise TableError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise TableError(
            f"line {line} of {path} is not UTF-8 text; save the table as 'CSV UTF-8'"
        ) from None
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", text))


def _rows(text: str, separator: str) -> Iterator[_Row]:
    """Those that hold anything. Strict, or a quote that never closes would swallow the rest."""
    source, line = io.StringIO(text, newline=""), 1
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells = [" ".join(cell.split()) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield _Row(line, cells, reader.line_num, len(row))
            line = reader.line_num + 1
    except csv.Error as error:
        raise TableError(f"line {line} cannot be read ({error}); check its quotes") from None


def _find_header(path: Path, text: str, expected: set[str]) -> tuple[str, _Row]:
    """The separator and row that name the most expected columns, over the most even rows."""
    found = []
    for separator in _SEPARATORS:
        rows: list[_Row] = []
        with suppress(TableError):  # Quotes are out of place under a wrong separator.
            rows.extend(islice(_rows(text, separator), _FIRST_ROWS))
        widths = [len(row.cells) for row in rows]
        width = mode(reversed(widths)) if rows else 0
        even = (separator != " " and width > 1, widths.count(width))
        for row in rows:
            # A title is narrower than the rows. The header is not, but for an unnamed index.
            filled = sum(map(bool, row.cells[1:])) + 1
            is_title = filled < min(width, 2) or (separator == " " and filled != width)
            named = 0 if is_title else len(expected.intersection(map(name_key, row.cells)))
            found.append(((named, even[0], filled >= width, even[1]), separator, row))
    if not found:
        next(_rows(text, ","), None)
        raise TableError(f"{path} is empty")
    (named, *_), separator, header = max(found, key=lambda each: each[0])
    numbers = pd.to_numeric(pd.Series(header.cells).str.replace(",", "."), errors="coerce")
    if not named and numbers.notna().all():
        raise TableError(f"line {header.line} should be the header, with a name for each column")
    return separator, header


def _without_total(cells: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Totals stand in the last rows, and start with a word that no other row has there."""
    while len(cells) > 1:
        line, row = cells.index[-1], cells.iloc[-1]
        name = (row != "").idxmax()
        if not _TOTAL.fullmatch(row[name]) or (cells[name] == row[name]).sum() > 1:
            break
        notes.append(f"line {line} starts with {row[name]!r}, so it is left out as a summary")
        cells = cells.iloc[:-1]
    return cells
