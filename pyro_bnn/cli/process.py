"""The command as a process: it starts quickly, and bad input ends it with a line, no traceback."""

import gc
import os
import sys
import traceback
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import click

INTERRUPTED = 130
SCRIPTS = "pyro_bnn.scripts"
"""Where click's context lists the user's Python files that have been run."""
_NO_MEMORY = ("can't allocate memory", "out of memory", "resource_exhausted")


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
            if (message := _message(error, ctx.meta.get(SCRIPTS, ()))) is None:
                raise
            raise click.ClickException(message) from error


@contextmanager
def loading() -> Iterator[None]:
    """For imports. Their objects last, so the collector need not walk them, now or at the exit."""
    modules, was_enabled = len(sys.modules), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        if was_enabled:
            gc.enable()


def tell(*lines: str) -> None:
    """On standard error, so that standard output holds the result alone."""
    for line in lines:
        click.echo(line, err=True)


def _message(error: BaseException, scripts: Collection[str]) -> str | None:
    """None for what click handles, and for a fault of our own, whose traceback is of use."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in scripts]
    if frames:
        return f"{frames[-1].filename}, line {frames[-1].lineno}: {type(error).__name__}: {error}"
    if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
        return f"{error.filename}: {error.strerror}" if error.filename else str(error)
    is_refused = isinstance(error, RuntimeError) and any(map(str(error).lower().count, _NO_MEMORY))
    if is_refused or isinstance(error, MemoryError):
        return "there is not enough memory for this job"
    # The library refuses bad input with these, and names the cause.
    if isinstance(error, ValueError) or (scripts and isinstance(error, SyntaxError | TypeError)):
        return " ".join([*getattr(error, "__notes__", ()), str(error)])
    return None


def _is_interrupt(error: BaseException | None) -> bool:
    """A library that is interrupted while it loads may raise an error of its own."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _show_warning(message: Warning | str, *origin: Any, **more: Any) -> None:
    tell(f"Warning: {message}")
