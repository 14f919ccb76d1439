"""From a SOURCE that names a problem to the problem, and to rows simulated from it."""

import runpy
from pathlib import Path

import click

from ..runtime import derive_seed, seeded
from ..singular import PROBLEMS, Problem
from .jobs import Job
from .process import SCRIPTS

SIMULATED_TEST_ROWS = 5000


def load_problem(source: str, seed: int) -> Problem:
    path = Path(source)
    if path.is_file():
        if context := click.get_current_context(silent=True):
            context.meta.setdefault(SCRIPTS, []).append(source)
        with seeded(derive_seed(seed, 0)):
            problem = runpy.run_path(source).get("problem")
        if not isinstance(problem, Problem):
            raise click.ClickException(
                f"{source} must define `problem`, a pyro_bnn.singular.Problem"
            )
    elif source in PROBLEMS:
        problem = PROBLEMS[source]()
    else:
        raise click.ClickException(
            f"{source!r} is neither a file nor a built-in problem ({', '.join(PROBLEMS)})"
        )
    return problem


def problem_job(source: str, rows: int, seed: int) -> Job:
    problem = load_problem(source, seed)
    train = problem.data(rows, seed=derive_seed(seed, 1))
    test = problem.data(min(5 * rows, SIMULATED_TEST_ROWS), seed=derive_seed(seed, 2))
    return Job(problem.model, train, test, truth=problem)
