"""The signal that a cell or a plot cannot be trusted or computed."""

from collections.abc import Iterator
from contextlib import contextmanager


class Blank(Exception):
    """Its message is the reason, for a person."""


@contextmanager
def refusal_as_blank() -> Iterator[None]:
    """A posterior refuses what it cannot do with a `ValueError` that gives the reason."""
    try:
        yield
    except ValueError as error:
        raise Blank(str(error)) from error


@contextmanager
def blank_as_refusal() -> Iterator[None]:
    """Outside a comparison there is no cell to leave blank."""
    try:
        yield
    except Blank as reason:
        raise ValueError(str(reason)) from None
