"""The file that `fit` writes and `predict` reads: a posterior, and how to read a table for it."""

from pathlib import Path
from typing import Any

import click

from ..posterior.base import Posterior
from ..posterior.saving import load, load_extra
from .network import Network, Units
from .process import tell
from .schema import Schema

KEY = "table"
VERSION = 1
"""Raise it when the schema or the network changes, and go on reading the older files."""


def save_fit(
    path: Path,
    posterior: Posterior,
    schema: Schema,
    network: Network,
    method: str,
    warning: str | None,
) -> None:
    saved = {
        "version": VERSION,
        "schema": schema.to_json(),
        "method": method,
        "hidden": network.hidden,
        "seed": network.seed,
        "units": network.units._asdict(),
        "warning": warning,
    }
    posterior.save(path, extra={KEY: saved})


def load_fit(path: Path) -> tuple[Posterior, Schema]:
    try:
        saved = _table_part(path)
        schema = Schema.from_json(saved["schema"])
        network = Network(Units(**saved["units"]), saved["hidden"], saved["seed"])
        posterior = load(path, network.model_for(saved["method"]))
    except (KeyError, TypeError) as error:
        raise click.ClickException(f"{path} is damaged: {error!r}") from error
    if saved.get("warning"):
        tell(f"Warning: the fit in {path} is {saved['warning']}")
    return posterior, schema


def _table_part(path: Path) -> dict[str, Any]:
    extra = load_extra(path)
    if not isinstance(extra, dict) or KEY not in extra:
        raise ValueError(
            f"{path} was not saved by `pyro-bnn fit`; load it in Python with its model"
        )
    if extra[KEY]["version"] > VERSION:
        raise ValueError(f"{path} was saved by a later release: upgrade pyro-bnn")
    return extra[KEY]
