"""What is fitted: a model with its training and test rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .network import Network, Units
from .table import Table

if TYPE_CHECKING:
    from ..singular import Problem

TEST_SHARE = 0.1


@dataclass(frozen=True)
class Job:
    model: Callable[..., Any]
    train: tuple[Any, Any]
    test: tuple[Any, Any]
    truth: "Problem | None" = None
    input_names: list[str] | None = None
    target_name: str | None = None
    notes: Sequence[str] = ()
    """What the user should know about it."""


@dataclass(frozen=True, kw_only=True)
class TableJob(Job):
    network: Network

    @classmethod
    def of(
        cls, train: Any, test: Any, classes: int | None, hidden: int, seed: int, **labels: Any
    ) -> "TableJob":
        network = Network(Units.of(train[0], train[1], classes), hidden, seed)
        return cls(network.model_for(), train, test, network=network, **labels)


def table_job(table: Table, hidden: int, seed: int, *, hold_out: bool) -> TableJob:
    """Unless `hold_out`, every row is fitted and there is none to test."""
    x, y, schema = table.x, table.y, table.schema
    train, test = np.arange(len(y)), np.arange(0)
    if hold_out:
        order = np.random.default_rng(seed).permutation(len(y))
        test, train = np.split(order, [max(2, round(TEST_SHARE * len(order)))])
    to_test = f" and {len(test):,} to test, chosen at random" if hold_out else ""
    inputs = f"{x.shape[1]:,} input{'s' * (x.shape[1] > 1)}"
    summary = f"{len(train):,} rows to fit{to_test}; {inputs} and {hidden:,} hidden units"
    classes = None if schema.classes is None else len(schema.classes)
    labels = {"input_names": schema.input_names, "target_name": schema.target}
    parts = (x[train], y[train]), (x[test], y[test])
    return TableJob.of(*parts, classes, hidden, seed, notes=[*table.notes, summary], **labels)
