"""A comparison for a terminal: the table with a column a fit, the verdicts, and the blanks."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping

import pandas as pd

from .fit import Fit
from .study import Study

WIDTH = 100
_GAP = 3
_NAME_WIDTH = 30


def render(study: Study, table: pd.DataFrame, notes: Mapping[str, Mapping[str, str]]) -> str:
    sections = [*_tables(study, table), "\n".join(_verdicts(study))]
    if blanks := list(_blanks(notes)):
        sections.append("\n".join(["Blank cells:", *blanks]))
    return "\n\n".join(sections)


def format_estimate(value: float, stderr: float) -> str:
    """The value to the decimal place of its error's second digit, and at most seven digits."""
    if not (math.isfinite(value) and 0 < stderr < math.inf):
        return f"{value:.4g}"
    size = max(abs(value), stderr)
    if not 1e-4 <= size < 1e7:
        return f"{value:.3g} ± {stderr:.2g}"
    places = max(0, min(1 - math.floor(math.log10(stderr)), 6 - math.floor(math.log10(size))))
    return f"{value:z.{places}f} ± {stderr:.{places}f}"


def inert(name: str) -> str:
    """A name that no spreadsheet takes for a formula."""
    return "'" + name if name.lstrip().startswith(("=", "+", "-", "@")) else name


def _cell(row: pd.Series, column: str) -> str:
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
        cells = [*header, *[""] * (height - len(header)), *(_cell(row, c) for c in shown)]
        width = max(map(len, cells), default=0) + _GAP
        if lines is not start and len(lines[0]) + width > WIDTH:
            yield "\n".join(map(str.rstrip, lines))
            lines = start
        lines = [line + cell.rjust(width) for line, cell in zip(lines, cells, strict=True)]
    yield "\n".join(map(str.rstrip, lines))


def _verdicts(study: Study) -> Iterator[str]:
    for fit in study.fits:
        facts = fit.diagnostics
        how = ", ".join(filter(None, [facts.method, facts.engine]))
        why = f". Not compiled: {facts.engine_reason}" if facts.engine_reason else ""
        yield _wrap(f"{fit.name} ({how}): {facts.verdict}{why}", "")


def _blanks(notes: Mapping[str, Mapping[str, str]]) -> Iterator[str]:
    """A line for each reason and set of columns, with the fits that share them."""
    groups = defaultdict(list)
    for name, reasons in notes.items():
        for reason in dict.fromkeys(reasons.values()):
            columns = ", ".join(column for column, own in reasons.items() if own == reason)
            groups[columns, reason].append(name)
    for (columns, reason), names in groups.items():
        yield _wrap(f"{columns} of {', '.join(names)}: {reason}", "  ")


def _wrap(text: str, indent: str) -> str:
    return textwrap.fill(text, WIDTH, initial_indent=indent, subsequent_indent=indent + "    ")
