"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click

METHODS = (
    "mean-field",
    "per-unit",
    "full-covariance",
    "low-rank",
    "gaussian-flow",
    "gamma-flow",
    "collapsed",
    "tilted",
    "implicit",
    "dropout",
    "laplace",
    "nuts",
)
HIDDEN = 50
COUNT = click.IntRange(min=1)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, readable=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
SHARE = click.FloatRange(0, 1, min_open=True, max_open=True)


class Settings(NamedTuple):
    """How the user wants the methods fitted. None leaves it to the model's size."""

    seed: int = 0
    steps: int | None = None
    draws: int | None = None
    target_accept: float | None = None


decimal = click.option(
    "--decimal",
    type=click.Choice(["point", "comma"]),
    help="The decimal mark, for a table whose numbers leave it open, as 1,234 does.",
)
draws = click.option(
    "--draws", type=click.IntRange(min=10), help="NUTS's draws a chain, and its steps of warm-up."
)
force = click.option("--force", is_flag=True, help="Replace what --out already holds.")
hidden = click.option(
    "--hidden",
    type=click.IntRange(1, 10_000),
    help=f"Hidden units of a table's network.  [default: {HIDDEN}]",
)
seed = click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    default=0,
    show_default=True,
    metavar="INTEGER",
    help="The same seed gives the same result.",
)
steps = click.option(
    "--steps", type=COUNT, help="Steps of SVI. By default, mostly until the loss levels off."
)
target_accept = click.option(
    "--target-accept",
    type=SHARE,
    help="NUTS's target_accept. A higher one takes shorter steps, and diverges less.  "
    "[default: 0.8]",
)

_TABLE = [
    click.option("--target", metavar="COLUMN", help="The table's column to predict."),
    click.option(
        "--task",
        type=click.Choice(["regression", "classes"]),
        help="By default a target of text, or of at most ten whole numbers, holds classes.",
    ),
    click.option("--drop", metavar="COLUMN", multiple=True, help="A column to leave out."),
    click.option(
        "--categorical",
        metavar="COLUMN",
        multiple=True,
        help="A column to read as categories, such as one of numeric codes.",
    ),
    click.option(
        "--missing",
        type=click.Choice(["skip", "fill"]),
        help="Skip the rows that have a missing cell, or fill it in. By default it is an error.",
    ),
    decimal,
]


def table(command: Callable[..., Any]) -> Callable[..., Any]:
    """The fields of `TableOptions`."""
    for option in reversed(_TABLE):
        command = option(command)
    return command
