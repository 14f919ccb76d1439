"""The `pyro-bnn` command. It imports torch only once a job starts, so that help is instant."""

from pathlib import Path

import click

METHODS = (
    "mean-field",
    "full-covariance",
    "low-rank",
    "gaussian-flow",
    "gamma-flow",
    "collapsed",
    "tilted",
    "implicit",
    "dropout",
    "nuts",
)
HIDDEN = 50
_COUNT = click.IntRange(min=1)


@click.group()
@click.version_option(package_name="pyro-bnn")
def main() -> None:
    """Bayesian neural networks in Pyro."""


@main.command()
@click.argument("source")
@click.option("--target", metavar="COLUMN", help="The column to predict, for a CSV file.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    help="A folder for the table and the plots.",
)
@click.option(
    "--method",
    "methods",
    type=click.Choice(METHODS),
    multiple=True,
    help="A method to fit; repeat for more. By default those that suit the model's size.",
)
@click.option("--rows", type=_COUNT, help="Rows to simulate from a problem.  [default: 1000]")
@click.option(
    "--task",
    type=click.Choice(["regression", "classes"]),
    help="For a CSV file. By default text, or at most ten whole numbers, are classes.",
)
@click.option(
    "--drop", metavar="COLUMN", multiple=True, help="A column of a CSV file to leave out."
)
@click.option("--hidden", type=_COUNT, help=f"Hidden units for a CSV file.  [default: {HIDDEN}]")
@click.option("--draws", type=_COUNT, help="NUTS's draws a chain, and its steps of warm-up.")
@click.option(
    "--anneal/--no-anneal",
    default=None,
    help="Estimate the true free energy, for variational gaps. By default for small models.",
)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True)
def compare(
    source: str,
    target: str | None,
    out: Path | None,
    methods: tuple[str, ...],
    rows: int | None,
    task: str | None,
    drop: tuple[str, ...],
    hidden: int | None,
    draws: int | None,
    anneal: bool | None,
    seed: int,
) -> None:
    """Fit guides and NUTS to SOURCE, and compare them.

    SOURCE is a built-in problem (tanh, tanh_zero, two_weight, two_weight_regular, reduced_rank,
    deep_linear, relu), a CSV file, or a Python file that defines a `problem`.
    """
    from .jobs import problem_job, table_job
    from .methods import run_comparison

    if Path(source).is_file() and Path(source).suffix != ".py":
        if rows is not None:
            raise click.UsageError("--rows is for a simulated problem, not a CSV file")
        job = table_job(Path(source), target, task, drop, hidden or HIDDEN, seed)
    else:
        job = problem_job(source, rows or 1000, seed)
        if target or task or drop or hidden:
            raise click.UsageError("--target, --task, --drop and --hidden are for a CSV file")
    _make_folder(out)
    comparison = run_comparison(job, methods, seed, draws=draws, anneal=anneal)
    click.echo(comparison)
    if out is not None:
        comparison.save(out)
        click.echo(f"\nWrote the table and the plots to {out}", err=True)


@main.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option(
    "--out",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    help="A folder for the tables, the plots and the finished cells, from which a sweep resumes.",
)
@click.option(
    "--method",
    "methods",
    type=click.Choice([*METHODS, "annealing"]),
    multiple=True,
    default=("mean-field", "gaussian-flow", "gamma-flow"),
    show_default=True,
    help="A method to fit; repeat for more. annealing gives the true free energy.",
)
@click.option(
    "--size",
    "sizes",
    type=_COUNT,
    multiple=True,
    help="A number of rows; repeat for more.  [default: five from 1000 to 5000]",
)
@click.option("--seeds", type=_COUNT, default=5, show_default=True, help="Data sets at each size.")
@click.option("--steps", type=_COUNT, help="Steps of SVI. By default, until the loss levels off.")
@click.option("--workers", type=_COUNT, help="Threads.  [default: one for each core]")
@click.option("--dask", metavar="ADDRESS", help="Run on the Dask cluster of this scheduler.")
def sweep(
    sources: tuple[str, ...],
    out: Path | None,
    methods: tuple[str, ...],
    sizes: tuple[int, ...],
    seeds: int,
    steps: int | None,
    workers: int | None,
    dask: str | None,
) -> None:
    """Fit methods to each SOURCE over sizes and seeds, and estimate their learning coefficients.

    SOURCE is a built-in problem, or a Python file that defines a `problem`.
    """
    from .sweeping import run_sweep

    if workers and dask:
        raise click.UsageError("a Dask cluster has its own workers, so leave --workers out")
    _make_folder(out)
    result = run_sweep(sources, methods, sizes, seeds, steps, workers, dask, out)
    click.echo(result)
    if out is not None:
        result.save(out)
        click.echo(f"\nWrote the tables and the plots to {out}", err=True)


def _make_folder(out: Path | None) -> None:
    """Fail before the fits, not after them."""
    try:
        if out is not None:
            out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise click.ClickException(f"cannot make the folder {out}: {error.strerror}") from None
