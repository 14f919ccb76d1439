"""How a table's columns become a network's inputs. A fit keeps it, to read new rows alike."""

import re
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd

from .numerals import Numbers
from .sheet import Sheet, name_key

Kind = Literal["number", "date", "category"]
MISSING = "(missing)"
"""The category of missing cells."""

_YEAR_FIRST = r"\d{4}[-./]\d\d?[-./]\d\d?([ T].*)?"
_DAY_FIRST = r"^(\d\d?)\.(\d\d?)\.(\d{4})\b"
_ANY_DATE = (
    r"(\d{1,4}[-./]\d\d?[-./]\d{1,4}|\d\d?[- ]\w{3,9}[- ]\d{2,4}|\w{3,9} \d\d?, \d{4})(\b|T\d).*"
)
_WHOLE = re.compile(r"0*(\d+)(?:\.0+)?")


@dataclass(frozen=True)
class Feature:
    """One column that the network reads."""

    name: str
    kind: Kind
    unit: str = ""
    categories: list[str] = field(default_factory=list)
    fill: float | None = None
    """What stands for a missing number or date. A second input then says where it does."""

    @property
    def input_names(self) -> list[str]:
        if self.kind == "category":
            return [f"{self.name} = {category}" for category in self.categories]
        name = f"{self.name} (days since 1970)" if self.kind == "date" else self.name
        return [name] if self.fill is None else [name, f"{self.name} is missing"]

    @property
    def allows_missing(self) -> bool:
        return self.fill is not None or MISSING in self.categories

    def encode(self, values: pd.Series) -> np.ndarray:
        """Shaped (row, input). A row is NaN for an unknown category, or a gap that has no fill."""
        if self.kind == "category":
            places = {category_key(each): place for place, each in enumerate(self.categories)}
            codes, distinct = pd.factorize(values.fillna(MISSING))
            found = np.array([places.get(category_key(each), -1) for each in distinct])[codes, None]
            return np.where(found < 0, np.nan, found == np.arange(len(self.categories)))
        if self.fill is None:
            return values.to_numpy(float)[:, None]
        return np.column_stack([values.fillna(self.fill), values.isna()]).astype(float)


@dataclass(frozen=True)
class Schema:
    features: list[Feature]
    target: str
    classes: list[str] | None
    decimal_comma: bool

    @property
    def input_names(self) -> list[str]:
        return [name for feature in self.features for name in feature.input_names]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Schema":
        features: Any = [Feature(**each) for each in saved["features"]]
        return cls(**saved | {"features": features})


def kind_of(numbers: Numbers, name: str) -> Kind:
    """What most of the column's cells are."""
    if numbers.sheet.present(name).head(1000).str.fullmatch(_ANY_DATE).mean() > 0.5:
        return "date"
    return "number" if numbers.are_in(name) else "category"


def read_column(numbers: Numbers, name: str, kind: Kind, remedy: str) -> tuple[pd.Series, str]:
    """A value for each row, NaN where it is missing, and the unit that is written beside them."""
    sheet, unit = numbers.sheet, ""
    if kind == "number":
        values, unit = numbers.read(name, remedy)
    else:
        values = _days(sheet, name, remedy) if kind == "date" else sheet.present(name)
    return values.reindex(sheet.cells.index), unit


def category_key(text: str) -> str:
    """The same for `Red`, `red` and `red.`, and for `7`, `07` and `7.0`."""
    key = name_key(text).removesuffix(".")
    return whole[1] if (whole := _WHOLE.fullmatch(key)) else key


def _days(sheet: Sheet, name: str, remedy: str) -> pd.Series:
    """01/02/2024 is two different days, so it is refused. With dots, the day comes first."""
    cells = sheet.present(name).str.removesuffix(" UTC")
    cells = cells.str.replace(_DAY_FIRST, r"\3-\2-\1", regex=True)
    ordered = cells.where(cells.str.fullmatch(_YEAR_FIRST).astype(bool))
    dates = pd.to_datetime(ordered, format="ISO8601", utc=True, errors="coerce")
    sheet.refuse(name, dates.isna(), f"is not a date of the form 2024-01-31; {remedy}")
    return (dates - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)
