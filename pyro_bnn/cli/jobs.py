"""From the command's SOURCE to a model with training and test rows."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import numpy as np

from ..runtime import derive_seed, seeded
from ..singular import PROBLEMS, Problem
from .network import table_model
from .process import SCRIPTS
from .table import Table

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
    """For methods that keep a single value of each weight."""
    has_classes: bool = False
    """Whether it is a table whose target is a class."""
    notes: list[str] = field(default_factory=list)
    """What the user should know about it. A report lists them."""

    def model_for(self, method: str) -> Callable[..., Any]:
        return (self.point_model if method in ("dropout", "laplace") else None) or self.model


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


def table_job(table: Table, hidden: int, seed: int, *, hold_out: bool) -> Job:
    """Unless `hold_out`, every row is fitted and there is none to test."""
    x, y, schema = table.x, table.y, table.schema
    train, test = np.arange(len(y)), np.arange(0)
    if hold_out:
        order = np.random.default_rng(seed).permutation(len(y))
        test, train = np.split(order, [max(2, round(TEST_SHARE * len(order)))])
    to_test = f" and {len(test):,} to test, chosen at random" if hold_out else ""
    inputs = f"{x.shape[1]:,} input{'s' * (x.shape[1] > 1)}"
    summary = f"{len(train):,} rows to fit{to_test}; {inputs} and {hidden:,} hidden units"
    fitted, classes = (x[train], y[train]), None if schema.classes is None else len(schema.classes)
    return Job(
        table_model(*fitted, classes, hidden, seed),
        fitted,
        (x[test], y[test]),
        input_names=schema.input_names,
        target_name=schema.target,
        point_model=table_model(*fitted, classes, hidden, seed, point=True),
        has_classes=classes is not None,
        notes=[*table.notes, summary],
    )
