"""A comparison as HTML, with its styles and plots inside it. The template escapes all text."""

import base64
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.colors import to_hex

from .. import plots
from ..blank import Blank
from ..columns import columns_of
from ..files import DPI
from ..fit import Fit
from ..plots.style import colour
from ..reading import Reading
from ..study import Study
from ..text import blank_groups, format_cell

_PIXELS_AN_INCH = 100
_TEMPLATES = Environment(
    loader=PackageLoader(__name__, "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(
    reading: Reading,
    blanks: Mapping[str, Mapping[str, str]],
    pictures: Mapping[str, bytes],
    *,
    whole_page: bool,
    title: str | None = None,
    notes: Sequence[str] = (),
) -> str:
    """A page, or one element to place in another's page."""
    study = reading.study
    groups = blank_groups(blanks)
    reasons = list(dict.fromkeys(reason for _, reason in groups))
    return _TEMPLATES.get_template("page.html" if whole_page else "report.html").render(
        title=title or "Posteriors compared",
        notes=notes,
        facts=list(_facts(study)),
        study=study,
        fits={fit.name: fit for fit in study.fits},
        colours={fit: to_hex(colour(study, fit)) for fit in study.fits},
        reading=reading,
        rows=list(_rows(reading, blanks, reasons)),
        reasons=reasons,
        groups=groups,
        plots=[_plot(kind, picture) for kind, picture in pictures.items()],
    )


def _facts(study: Study) -> Iterator[tuple[str, str]]:
    if study.target_name:
        yield "Target", study.target_name
    if study.input_names:
        yield "Inputs", f"{len(study.input_names):,}"
    if study.anchor is not None:
        description = study.anchor.fitted.description
        yield "Fitted rows", f"{description.rows.count:,}"
        yield "Latent values", f"{description.size:,}"
    with suppress(Blank):
        yield "Test rows", f"{len(study.fits[0].test_log_prob):,}"


def _rows(
    reading: Reading, blanks: Mapping[str, Mapping[str, str]], reasons: list[str]
) -> Iterator[dict[str, Any]]:
    """The table on its side, without the columns that are all blank."""

    def cell(column: str, fit: Fit) -> dict[str, Any]:
        reason = blanks[fit.name].get(column)
        value, _, error = format_cell(reading.table.loc[fit.name], column).partition(" ± ")
        return {
            "value": value,
            "error": error,
            "reason": reason,
            "footnote": None if reason is None else reasons.index(reason) + 1,
            "leads": fit in reading.leaders.get(column, ()),
        }

    for column in columns_of(reading.study):
        if reading.table[column.name].notna().any():
            cells = [cell(column.name, fit) for fit in reading.study.fits]
            yield {"name": column.name, "meaning": column.meaning, "cells": cells}


def _plot(kind: str, picture: bytes) -> dict[str, Any]:
    """Every plot is shown at one scale, so that its text has one size."""
    width, height = (side * _PIXELS_AN_INCH // DPI for side in struct.unpack(">II", picture[16:24]))
    return {
        "heading": plots.PLOTS[kind].heading,
        "caption": plots.PLOTS[kind].caption,
        "data": base64.b64encode(picture).decode(),
        "width": width,
        "height": height,
    }
