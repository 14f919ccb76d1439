"""From the command's SOURCE to a model with training and test rows."""

import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np

from ..runtime import derive_seed, seeded
from ..singular import PROBLEMS, Problem
from .network import table_model
from .table import read_table

TEST_SHARE = 0.1
SIMULATED_TEST_ROWS = 5000


@dataclass(frozen=True)
class Job:
    model: Callable[..., Any]
    train: tuple[Any, Any]
    test: tuple[Any, Any]
    truth: Problem | None = None
    input_names: list[str] | None = None
    target_name: str | None = None
    point_model: Callable[..., Any] | None = None
    """Under a fixed prior, for methods whose point weights would collapse a learned one."""


def load_problem(source: str, seed: int) -> Problem:
    path = Path(source)
    if path.is_file():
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


def table_job(
    path: Path, target: str | None, task: str | None, drop: Sequence[str], hidden: int, seed: int
) -> Job:
    table = read_table(path, target, task, drop)
    order = np.random.default_rng(seed).permutation(len(table.y))
    test, train = np.split(order, [max(2, round(TEST_SHARE * len(order)))])
    split = f"{len(train):,} rows to fit and {len(test):,} to test, with {table.x.shape[1]} inputs"
    for note in (*table.notes, split):
        click.echo(note, err=True)
    x, y = table.x, table.y
    classes = None if table.classes is None else len(table.classes)
    model = table_model(x[train], y[train], classes, hidden, seed)
    return Job(
        model,
        (x[train], y[train]),
        (x[test], y[test]),
        input_names=table.input_names,
        target_name=table.target_name,
        point_model=table_model(x[train], y[train], classes, hidden, seed, fixed_prior=True),
    )
