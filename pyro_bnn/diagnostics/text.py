"""A comparison for a terminal: the table with a column a fit, its reading, and the blanks."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping

import pandas as pd

from ..posterior.estimate import format_estimate
from .fit import Fit
from .reading import Reading
from .study import Study

WIDTH = 100
_GAP = 3
_NAME_WIDTH = 30


def render(reading: Reading, notes: Mapping[str, Mapping[str, str]]) -> str:
    study = reading.study
    accounts = [_wrap(f"{fit.name}: {fit.account}", "") for fit in study.fits]
    sections = [*_tables(study, reading.table), "\n".join(accounts), "\n".join(_reading(reading))]
    blanks = [
        _wrap(f"{columns} of {', '.join(names)}: {reason}", "  ")
        for (columns, reason), names in blank_groups(notes).items()
    ]
    if blanks:
        sections.append("\n".join(["Blank cells:", *blanks]))
    return "\n\n".join(sections)


def format_cell(row: pd.Series, column: str) -> str:
    value = row[column]
    if math.isnan(value):
        return "-"
    if column == "converged":
        return "yes" if value else "NO"
    if f"{column}_se" in row:
        return format_estimate(value, row[f"{column}_se"])
    return f"{value:.2f}" if abs(value) < 100 else f"{value:.0f}"


def _mark(study: Study, fit: Fit) -> str:
    if fit.diagnostics.converged is False:
        return "NOT CONVERGED"
    return "(reference)" if fit is study.reference else ""


def _tables(study: Study, table: pd.DataFrame) -> Iterator[str]:
    """As many fits side by side as the width allows; rows that are all blank are left out."""
    shown = [c for c in table.columns if not c.endswith("_se") and table[c].notna().any()]
    names = [textwrap.wrap(fit.name, _NAME_WIDTH) for fit in study.fits]
    headers = [[*name, _mark(study, fit)] for name, fit in zip(names, study.fits, strict=True)]
    headers = [[line for line in header if line] for header in headers]
    height = max(map(len, headers))
    margin = max(map(len, shown), default=0)
    start = [name.ljust(margin) for name in [""] * height + shown]
    lines = start
    for (_, row), header in zip(table.iterrows(), headers, strict=True):
        cells = [*header, *[""] * (height - len(header)), *(format_cell(row, c) for c in shown)]
        width = max(map(len, cells), default=0) + _GAP
        if lines is not start and len(lines[0]) + width > WIDTH:
            yield "\n".join(map(str.rstrip, lines))
            lines = start
        lines = [line + cell.rjust(width) for line, cell in zip(lines, cells, strict=True)]
    yield "\n".join(map(str.rstrip, lines))


def _reading(reading: Reading) -> Iterator[str]:
    warnings = [("Warning", words) for words in reading.warnings]
    for topic, words in [("Which fit to trust", reading.verdict), *warnings, *reading.findings]:
        text = "".join(word if isinstance(word, str) else word.name for word in words)
        yield _wrap(f"{topic}: {text}", "")


def blank_groups(notes: Mapping[str, Mapping[str, str]]) -> dict[tuple[str, str], list[str]]:
    """From a list of columns and a reason to the fits that share them."""
    groups = defaultdict(list)
    for name, reasons in notes.items():
        for reason in dict.fromkeys(reasons.values()):
            columns = ", ".join(column for column, own in reasons.items() if own == reason)
            groups[columns, reason].append(name)
    return groups


def _wrap(text: str, indent: str) -> str:
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + "    ",
        break_on_hyphens=False,
    )
