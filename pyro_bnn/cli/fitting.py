"""What `fit` does: fit one method to every row of a table, and save it."""

import time
from pathlib import Path

import click

from ..inference.svi import FitError
from ..posterior.sources import from_draws
from .fitted import save_fit
from .jobs import table_job
from .methods import advice
from .options import Settings
from .process import tell
from .table import Table
from .table_methods import TablePlan

MAX_SAVED_VALUES = 2**23


def fit_and_save(
    table: Table,
    out: Path,
    method: str | None,
    hidden: int,
    settings: Settings,
    checkpoint: Path | None,
) -> None:
    job = table_job(table, hidden, settings.seed, hold_out=False)
    tell(*job.notes)
    plan = TablePlan(job, settings)
    method, started = method or plan.recommended, time.perf_counter()
    try:
        posterior = plan.fit(method, checkpoint)
    except (FitError, ValueError) as error:
        raise click.ClickException(f"{method} failed: {error}") from error
    facts, seconds = posterior.diagnostics, time.perf_counter() - started
    tell(f"fitted {method} in {seconds:.1f} s; {facts.verdict}", *advice(method, posterior))
    if method == "collapsed":  # The guide would bring the rows along, and read them for each draw.
        count = min(max(MAX_SAVED_VALUES // plan.description.size, 100), 1000)
        draws = posterior.sample(count, seed=settings.seed)
        posterior = from_draws(job.model, draws, data=job.train)
    warning = facts.verdict if facts.converged is False else None
    save_fit(out, posterior, table.schema, job.network, method, warning)
