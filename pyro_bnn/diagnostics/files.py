"""Write tables and plots, for a comparison and a sweep alike."""

import io
import re
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DPI = 144
_NUMBER = re.compile(r"[-+][\d.,]+([eE][-+]?\d+)?")


def write_files(folder: str | PathLike[str], files: Iterable[tuple[str, bytes]]) -> list[Path]:
    """Each is written as it comes, so a plot that fails does not cost the table."""
    folder, paths = Path(folder), []
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files:
        paths.append(folder / name)
        paths[-1].write_bytes(content)
    return paths


def as_csv(table: pd.DataFrame) -> bytes:
    """Without its index, and with no text that a spreadsheet would take for a formula."""
    texts = table.select_dtypes(exclude=["number", "bool"])
    safe = table.copy()
    safe[texts.columns] = texts.map(_inert)
    return safe.rename(columns=_inert).to_csv(index=False).encode()


def as_png(figure: "Figure") -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=DPI)
    return picture.getvalue()


def _inert(cell: Any) -> Any:
    if not isinstance(cell, str) or not cell.lstrip().startswith(("=", "+", "-", "@")):
        return cell
    return cell if _NUMBER.fullmatch(cell) else f"'{cell}"
