"""How the command ends when something outside it goes wrong: with a line, never a traceback."""

import os
import sys
import warnings
from typing import Any

import click

INTERRUPTED = 130


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except BaseException as error:
            if _is_interrupt(error):
                click.echo("\nInterrupted", err=True)
                sys.stdout.flush()
                os._exit(INTERRUPTED)  # An ordinary exit would wait for the fits on other threads.
            if isinstance(error, MemoryError):
                raise click.ClickException("there is not enough memory for this job") from error
            if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
                message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
                raise click.ClickException(message) from error
            raise


def tell(*lines: str) -> None:
    """On standard error, so that standard output holds the result alone."""
    for line in lines:
        click.echo(line, err=True)


def _is_interrupt(error: BaseException | None) -> bool:
    """A library that is interrupted while it loads may raise an error of its own."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _show_warning(message: Warning | str, *origin: Any, **more: Any) -> None:
    tell(f"Warning: {message}")
