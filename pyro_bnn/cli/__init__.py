"""The `pyro-bnn` command.

Each command imports what it needs as it goes, so help is instant, and a faulty table or path is
refused before torch has loaded.
"""

from pathlib import Path
from typing import Any

import click

from . import options
from .options import COUNT, EXISTING_FILE, FOLDER, HIDDEN, METHODS, NEW_FILE, SHARE, Settings
from .outputs import prepare
from .process import Commands, loading, tell


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="pyro-bnn")
def main() -> None:
    """Bayesian neural networks in Pyro."""


@main.command(short_help="Fit guides and NUTS, and report which to trust.")
@click.argument("source")
@click.option("--out", type=FOLDER, help="A folder for report.html, the table and the plots.")
@click.option(
    "--method",
    "methods",
    type=click.Choice(METHODS),
    multiple=True,
    help="A method to fit; repeat for more. By default those that suit the model's size.",
)
@click.option("--checkpoint", type=FOLDER, help="A folder from which the same command resumes.")
@click.option(
    "--rows",
    type=click.IntRange(1, 10**7),
    help="Rows to simulate from a problem.  [default: 1000]",
)
@options.table
@options.hidden
@options.steps
@options.draws
@options.target_accept
@click.option(
    "--anneal/--no-anneal",
    default=None,
    help="Estimate the true free energy, for variational gaps. By default for small models.",
)
@options.seed
@options.force
def compare(
    source: str,
    out: Path | None,
    methods: tuple[str, ...],
    checkpoint: Path | None,
    rows: int | None,
    hidden: int | None,
    steps: int | None,
    draws: int | None,
    target_accept: float | None,
    anneal: bool | None,
    seed: int,
    force: bool,
    **reading: Any,
) -> None:
    """Fit guides and NUTS to SOURCE, and compare them.

    SOURCE is a built-in problem (tanh, tanh_zero, two_weight, two_weight_regular, reduced_rank,
    deep_linear, relu), a CSV file, or a Python file that defines a `problem`.
    """
    from .table import TableOptions, read_table

    path, table = Path(source), None
    if path.exists() and not path.is_dir() and path.suffix != ".py":
        if rows is not None:
            raise click.UsageError("--rows is for a simulated problem, not a CSV file")
        table = read_table(path, TableOptions(**reading))
    elif given := [f"--{name}" for name, value in (reading | {"hidden": hidden}).items() if value]:
        raise click.UsageError(f"{given[0]} is for a CSV file, and there is none named {source!r}")
    elif "laplace" in methods:
        raise click.UsageError("--method laplace is for a CSV file")

    with loading():
        from ..diagnostics.comparison import Comparison
        from .comparing import run_comparison
        from .jobs import table_job
        from .methods import Plan
        from .problems import problem_job
        from .table_methods import TablePlan

    settings = Settings(seed, steps, draws, target_accept)
    if table is None:
        plan = Plan(problem_job(source, rows or 1000, seed), settings)
    else:
        plan = TablePlan(table_job(table, hidden or HIDDEN, seed, hold_out=True), settings)
    if out is not None:
        prepare((out / name for name in Comparison.file_names()), [path], force=force)
    if checkpoint is not None:
        checkpoint.mkdir(parents=True, exist_ok=True)
    tell(*plan.job.notes)
    comparison, notes, stopped = run_comparison(plan, methods, anneal, checkpoint)
    click.echo(comparison)
    if out is not None:
        title = f"Posteriors compared on {click.format_filename(path.name)}"
        *_, page = comparison.save(out, title=title, notes=notes)
        tell(f"\nWrote {page}, with the table and the plots beside it")
    if stopped:
        raise KeyboardInterrupt


@main.command(short_help="Fit a network to a table, and save it.")
@click.argument("path", metavar="TABLE", type=EXISTING_FILE)
@click.option("--out", type=NEW_FILE, required=True, help="The file to save the fit in.")
@click.option("--method", type=click.Choice(METHODS), help="By default the recommended one.")
@click.option("--checkpoint", type=NEW_FILE, help="A file from which the same command resumes.")
@options.table
@options.hidden
@options.steps
@options.draws
@options.target_accept
@options.seed
@options.force
def fit(
    path: Path,
    out: Path,
    method: str | None,
    checkpoint: Path | None,
    hidden: int | None,
    steps: int | None,
    draws: int | None,
    target_accept: float | None,
    seed: int,
    force: bool,
    **reading: Any,
) -> None:
    """Fit a network to every row of the CSV file TABLE, and save it for `predict`."""
    from .table import TableOptions, read_table

    table = read_table(path, TableOptions(**reading))
    prepare([out], [path], force=force)

    with loading():
        from .fitting import fit_and_save

    settings = Settings(seed, steps, draws, target_accept)
    fit_and_save(table, out, method, hidden or HIDDEN, settings, checkpoint)
    tell(f"Wrote {out}")


@main.command(short_help="Predict new rows from a saved fit.")
@click.argument("saved", metavar="FILE", type=EXISTING_FILE)
@click.argument("path", metavar="TABLE", type=EXISTING_FILE)
@click.option("--out", type=NEW_FILE, help="The CSV file to write.  [default: standard output]")
@click.option(
    "--level", type=SHARE, default=0.9, show_default=True, help="The probability of each interval."
)
@options.decimal
@options.seed
@options.force
def predict(
    saved: Path,
    path: Path,
    out: Path | None,
    level: float,
    decimal: str | None,
    seed: int,
    force: bool,
) -> None:
    """Predict each row of the CSV file TABLE from the FILE that `fit` saved.

    Columns are matched by name. The result is the table, with the predictions in new columns.
    """
    prepare([out] if out else [], [saved, path], force=force)

    with loading():
        from ..diagnostics.files import as_csv
        from .fitted import load_fit
        from .predicting import predict_table

    content = as_csv(predict_table(*load_fit(saved), path, decimal, level, seed))
    if out is None:
        click.echo(content, nl=False)
    else:
        out.write_bytes(content)
        tell(f"Wrote {out}")


@main.command(short_help="Estimate learning coefficients over sizes and seeds.")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option(
    "--out",
    type=FOLDER,
    help="A folder for the tables, the plots and the finished cells, from which a sweep resumes.",
)
@click.option(
    "--method",
    "methods",
    type=click.Choice([*(m for m in METHODS if m != "laplace"), "annealing"]),
    multiple=True,
    default=("mean-field", "gaussian-flow", "gamma-flow"),
    show_default=True,
    help="A method to fit; repeat for more. annealing gives the true free energy.",
)
@click.option(
    "--size",
    "sizes",
    type=COUNT,
    multiple=True,
    help="A number of rows; repeat for more.  [default: five from 1000 to 5000]",
)
@click.option("--seeds", type=COUNT, default=5, show_default=True, help="Data sets at each size.")
@options.steps
@click.option("--workers", type=COUNT, help="Threads.  [default: one for each core]")
@click.option("--dask", metavar="ADDRESS", help="Run on the Dask cluster of this scheduler.")
@options.force
def sweep(
    sources: tuple[str, ...],
    out: Path | None,
    methods: tuple[str, ...],
    sizes: tuple[int, ...],
    seeds: int,
    steps: int | None,
    workers: int | None,
    dask: str | None,
    force: bool,
) -> None:
    """Fit methods to each SOURCE over sizes and seeds, and estimate their learning coefficients.

    SOURCE is a built-in problem, or a Python file that defines a `problem`.
    """
    if workers and dask:
        raise click.UsageError("a Dask cluster has its own workers, so leave --workers out")

    with loading():
        from ..singular import Sweep
        from .problems import load_problem
        from .sweeping import run_sweep

    problems = {source: load_problem(source, 0) for source in sources}
    if out is not None:
        resumes = any(out.glob("cells/*"))
        prepare((out / name for name in Sweep.file_names()), [], force=force or resumes)
    result = run_sweep(problems, methods, sizes, seeds, steps, workers, dask, out)
    click.echo(result)
    if out is not None:
        result.save(out)
        tell(f"\nWrote the tables and the plots to {out}")
