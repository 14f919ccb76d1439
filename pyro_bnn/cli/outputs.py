"""Check where results will go before the work starts, so that neither they nor a file are lost."""

import errno
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import click


def prepare(paths: Iterable[Path], sources: Iterable[Path], *, force: bool) -> None:
    """Make the folders of `paths`. None may be a source, or without `force` be there already."""
    paths, sources = list(paths), [source for source in sources if source.exists()]
    for path in filter(os.path.lexists, paths):
        if path.exists() and any(map(path.samefile, sources)):
            raise click.ClickException(f"{path} is an input of this command; choose another --out")
        if not path.is_file():
            raise click.ClickException(f"{path} is not a plain file; choose another --out")
        if not force:
            raise click.ClickException(f"{path} exists; choose another --out, or pass --force")
        if not os.access(path, os.W_OK):
            raise click.ClickException(f"cannot write to {path}: it is read-only")
    for path in paths:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as trial:
                (Path(trial) / path.name).touch()
        except OSError as error:
            reason = "a file is in the way" if error.errno == errno.EEXIST else error.strerror
            raise click.ClickException(f"cannot write to {path}: {reason}") from None
