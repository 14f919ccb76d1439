"""Numbers as people write them: decimal commas, thousands marks, units and brackets."""

import math
import re
from functools import cached_property
from typing import NamedTuple

import pandas as pd

from .sheet import Sheet, quoted

LARGEST = 1e100
"""The squares of a column must not overflow."""

# Any three capitals would also take in codes such as SKU 12.
_CODES = "USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|NZD|BRL|MXN|SEK|NOK|DKK|PLN|CZK|ZAR"
_CURRENCY = rf"[A-Z]{{0,2}}\$|[£¥฿\u20a0-\u20bf]|{_CODES}|(?:kr|Rs)\.?"
_WORD = r"[^\W\d_]{1,6}\.?"
_UNIT = rf"%|{_CURRENCY}|°?(?:(?:sq\.? )?{_WORD})?[23]?(?:/{_WORD}[23]?)?"
_NUMERAL = re.compile(
    rf"(?P<sign>[-+]?)(?:(?P<before>{_CURRENCY}) ?(?P<inner>-?))?"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]{0,400}\d)?\.?)(?P<exponent>[eE][-+]?\d+)?"
    rf"(?P<trailing>-?) ?(?P<after>{_UNIT})"
)
_ORDINARY = re.compile(r"-?\d+\.(\d\d?|\d{4,})([eE][-+]?\d+)?")
_PLAIN = str.maketrans("\N{MINUS SIGN}\N{EN DASH}\N{RIGHT SINGLE QUOTATION MARK}", "--'")
# Thousands come in threes, or in India in twos before the last three.
_DIGITS = {
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}({marks}\d{{3}})+{indian})([{mark}]\d*)?")
    for mark, marks, indian in ((".", "[,' ]", r"|[1-9]\d?(,\d\d)+,\d{3}"), (",", "[.' ]", ""))
}


class Numeral(NamedTuple):
    """A cell's value under each decimal mark; NaN where it is no number under that mark."""

    point: float
    comma: float
    unit: str | None
    """None where the cell is nothing like a number."""
    is_plain: bool = False
    """Whether it has no thousands mark, decimal comma or brackets."""


def parse(text: str) -> Numeral:
    if _ORDINARY.fullmatch(text):  # Most cells, so it is worth a short cut.
        return Numeral(float(text), math.nan, "", True)
    bracketed = text.startswith("(") and text.endswith(")")
    found = _NUMERAL.fullmatch((text[1:-1] if bracketed else text).translate(_PLAIN))
    if found is None:
        return Numeral(math.nan, math.nan, None)
    digits, unit = found["digits"], (found["before"] or "") + found["after"]
    sign = "-" * bracketed + found["sign"] + (found["inner"] or "")
    exponent = found["exponent"] or ""

    def value(mark: str) -> float:
        if len(sign) > 1 or found["trailing"] or not _DIGITS[mark].fullmatch(digits):
            return math.nan
        whole, _, fraction = digits.partition(mark)
        return float(f"{sign}{''.join(filter(str.isdigit, whole))}.{fraction}{exponent}")

    is_plain = not bracketed and digits.replace(".", "", 1).isdigit()
    return Numeral(value("."), value(","), unit, is_plain)


class Numbers:
    """Reads a sheet's columns. What `1,234` means follows from the cells that allow one reading.

    Args:
        decimal: `"point"` or `"comma"`, if the user named the mark.
        expect_comma: Whether a point is in doubt even in a file with commas between its cells.
    """

    def __init__(self, sheet: Sheet, decimal: str | None, *, expect_comma: bool = False) -> None:
        self.sheet, self.decimal = sheet, decimal
        self.found_comma = False
        """Whether a column so far had decimal commas."""
        is_plain_csv = sheet.separator not in ";\t" or len(sheet.cells.columns) == 1
        self._point_is_usual = is_plain_csv and not expect_comma
        self._parsed: dict[str, pd.DataFrame] = {}

    def are_in(self, name: str) -> bool:
        """Whether the column is meant as numbers."""
        return bool(self._numerals(name)["unit"].notna().mean() >= 0.5)

    def read(self, name: str, remedy: str) -> tuple[pd.Series, str]:
        """The values of the cells that are not missing, and their one unit."""
        sheet, numerals = self.sheet, self._numerals(name)
        if numerals.empty:
            return pd.Series(dtype=float), ""
        unreadable = numerals[["point", "comma"]].isna().all(axis=1)
        sheet.refuse(name, unreadable, f"is not a number; {remedy}")
        unit = numerals["unit"].mode().iloc[0]
        theirs = f"are in {unit!r}" if unit else "have no unit"
        problem = f"is not like the column's other numbers, which {theirs}; {remedy}"
        sheet.refuse(name, numerals["unit"] != unit, problem)
        mark = self.decimal or _shown_mark(numerals) or self._guess_mark(name, numerals)
        values = numerals[mark]
        sheet.refuse(name, values.isna(), f"is not a number with a decimal {mark}; {remedy}")
        sheet.refuse(name, values.abs() > LARGEST, f"is beyond the limit of {LARGEST:g}")
        self._note_changes(name, values, unit, mark)
        self.found_comma |= mark == "comma"
        return values, unit

    def _note_changes(self, name: str, values: pd.Series, unit: str, mark: str) -> None:
        """With the most doubtful cell as the example. Plain decimal commas are noted only once."""
        numerals, cells = self._numerals(name), self.sheet.cells[name]
        changed = ~numerals["is_plain"] | (values != numerals["point"])
        if self.found_comma and mark == _shown_mark(numerals) == "comma":
            changed &= cells[changed.index].str.contains(r"[.' (]")
        if changed.any() or unit:
            doubtful = changed & _ambiguous(numerals)
            line = (doubtful if doubtful.any() else changed).idxmax()
            self.sheet.notes.append(
                f"in {name!r}, numbers such as {quoted(cells[line])} on line {line} are read as "
                f"{values[line]:.15g}"
            )

    def _numerals(self, name: str) -> pd.DataFrame:
        if name not in self._parsed:
            cells = self.sheet.present(name)
            places, distinct = pd.factorize(cells)
            numerals = pd.DataFrame(map(parse, distinct), columns=Numeral._fields)
            self._parsed[name] = numerals.iloc[places].set_axis(cells.index)
        return self._parsed[name]

    @cached_property
    def _sheet_marks(self) -> set[str]:
        names = filter(self.are_in, self.sheet.cells.columns)
        return {mark for name in names if (mark := _shown_mark(self._numerals(name)))}

    def _guess_mark(self, name: str, numerals: pd.DataFrame) -> str:
        """For a column that shows none: that of the other columns, or of an ordinary CSV file."""
        ambiguous = _ambiguous(numerals)
        if not ambiguous.any():
            return "point"
        if len(self._sheet_marks) == 1:
            return next(iter(self._sheet_marks))
        if self._sheet_marks or not self._point_is_usual or not numerals["is_plain"].all():
            point, comma = numerals.loc[ambiguous.idxmax(), ["point", "comma"]]
            problem = f"is {point:g} with --decimal point, and {comma:g} with --decimal comma"
            self.sheet.refuse(name, ambiguous, f"{problem}; say which")
        return "point"


def _ambiguous(numerals: pd.DataFrame) -> pd.Series:
    return (numerals["point"] - numerals["comma"]).abs() > 0


def _shown_mark(numerals: pd.DataFrame) -> str | None:
    """The mark under which more cells are numbers, if there are cells that need one."""
    point, comma = numerals["point"].notna(), numerals["comma"].notna()
    if (point == comma).all():
        return None
    return "point" if point.sum() >= comma.sum() else "comma"
