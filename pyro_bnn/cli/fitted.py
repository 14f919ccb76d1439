"""The file that `fit` writes and `predict` reads: a posterior, and how to read a table for it."""

from pathlib import Path
from typing import Any

import click

from ..inference.svi import FitError
from ..posterior.base import Posterior
from ..posterior.saving import load, load_extra
from ..posterior.sources import from_draws
from .jobs import Job, table_job
from .methods import Plan
from .network import Units
from .process import tell
from .schema import Schema
from .table import Table

KEY = "table"
MAX_SAVED_VALUES = 2**23
VERSION = 1
"""Raise it when the schema or the network changes, and go on reading the older files."""


def fit_and_save(
    table: Table,
    out: Path,
    method: str | None,
    hidden: int,
    draws: int | None,
    seed: int,
    checkpoint: Path | None,
) -> None:
    job = table_job(table, hidden, seed, hold_out=False)
    tell(*job.notes)
    plan = Plan.of(job)
    method = method or plan.recommended
    try:
        posterior = plan.fit(method, draws, seed, checkpoint)
    except (FitError, ValueError) as error:
        raise click.ClickException(f"{method} failed: {error}") from error
    facts = posterior.diagnostics
    tell(f"fitted {method} in {facts.seconds:.1f} s; {facts.verdict}")
    saved = {
        "version": VERSION,
        "schema": table.schema.to_json(),
        "method": method,
        "hidden": hidden,
        "seed": seed,
        "units": job.units and job.units._asdict(),
        "warning": facts.verdict if facts.converged is False else None,
    }
    if method == "collapsed":  # The guide would bring the rows along, and read them for each draw.
        count = min(max(MAX_SAVED_VALUES // plan.description.size, 100), 1000)
        posterior = from_draws(job.model, posterior.sample(count, seed=seed), data=job.train)
    posterior.save(out, extra={KEY: saved})


def load_fit(path: Path) -> tuple[Posterior, Schema]:
    try:
        saved = _table_part(path)
        schema = Schema.from_json(saved["schema"])
        job = Job.of_rows(Units(**saved["units"]), saved["hidden"], saved["seed"], None, None)
        posterior = load(path, job.model_for(saved["method"]))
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
