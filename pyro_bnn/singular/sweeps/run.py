"""`sweep`: from its arguments to the batches that are still to be run, and on to the table."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from itertools import product
from numbers import Integral
from os import PathLike
from typing import Any

import pandas as pd
import torch

from ...runtime import progress_bar, require_count
from ..problem import Problem
from .cells import Batch, Cell
from .method import Method
from .result import Sweep
from .store import Store, cell_keys
from .workers import run_batches

SIZES = (1000, 1500, 2250, 3350, 5000)
_ESTIMATES = ("free_energy", "normalised_free_energy", "test_log_density", "generalisation_error")
_NUMBERS = [*(name + end for name in _ESTIMATES for end in ("", "_se")), "steps", "seconds"]


@torch.inference_mode(False)
def sweep(
    problem: Problem | Mapping[str, Problem],
    methods: Mapping[str, Any],
    *,
    sizes: Iterable[int] = SIZES,
    seeds: int | Iterable[int] = 5,
    test_rows: int = 5000,
    executor: Executor | None = None,
    folder: str | PathLike[str] | None = None,
    progress: bool | None = None,
) -> Sweep:
    """Fit each method to each problem at each size and seed, and find λ_vfe and λ_vge.

    A guide's seeds at one size run as one compiled program. A fit that fails leaves a blank cell
    with a note.

    Args:
        problem: A `Problem`, or a dict of them by name.
        methods: From a label to a factory `model -> guide`, `"nuts"`, `"annealing"`, or a `Method`
            that gives one of those its options.
        sizes: The numbers of rows.
        seeds: How many, or which. Each has its own data at each size, which all methods share.
        test_rows: The simulated rows on which each fit is tested.
        executor: Any `concurrent.futures.Executor`, such as Dask's `client.get_executor()`.
        folder: Where finished cells are kept. A cell is reused only if the model, the method, the
            data and the libraries are unchanged.
    """
    problems, chosen = _problems(problem), _methods(methods)
    sizes, test_rows = (
        _distinct("sizes", sizes, 1),
        require_count("test_rows", test_rows, minimum=2),
    )
    seeds = range(require_count("seeds", seeds)) if isinstance(seeds, Integral) else seeds
    seeds = _distinct("seeds", seeds, 0)
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            "executor must be a concurrent.futures.Executor, such as Dask's "
            f"client.get_executor(), not a {type(executor).__name__}"
        )
    store = Store(folder)
    cells: dict[tuple[str, str, int, int], Cell | None] = {}
    waiting: list[tuple[tuple[str, str, int], Batch, dict[int, str]]] = []
    for label in product(problems, chosen, sizes):
        batch = Batch(problems[label[0]], chosen[label[1]], label[2], seeds, test_rows)
        try:
            keys = cell_keys(batch)
        except Exception as error:
            error.add_note(f"The sweep cannot fit {label[1]!r} to {label[0]!r} at n = {label[2]}.")
            raise
        cells |= {(*label, seed): store.read(key) for seed, key in keys.items()}
        if missing := tuple(seed for seed in seeds if cells[*label, seed] is None):
            waiting.append((label, replace(batch, seeds=missing), keys))
    results = run_batches([batch for _, batch, _ in waiting], executor)
    with progress_bar("sweep", len(cells), progress) as bar, closing(results):
        bar.update(sum(cell is not None for cell in cells.values()))
        for index, finished in results:
            label, batch, keys = waiting[index]
            for seed, cell in zip(batch.seeds, finished, strict=True):
                store.write(keys[seed], cell)
                cells[*label, seed] = cell
            bar.update(len(finished))
    return Sweep(_table(cells), {name: each.rlct for name, each in problems.items()})


def _problems(problem: Any) -> dict[str, Problem]:
    if isinstance(problem, Problem):
        model = problem.model
        return {str(problem.name or getattr(model, "__name__", type(model).__name__)): problem}
    problems = problem if isinstance(problem, Mapping) else {}
    if not problems or not all(isinstance(each, Problem) for each in problems.values()):
        raise TypeError(f"problem must be a Problem, or a dict of them, not {problem!r}")
    return {str(name): each for name, each in problems.items()}


def _methods(methods: Any) -> dict[str, Method]:
    if not (isinstance(methods, Mapping) and methods):
        raise TypeError('methods must be a dict, such as {"mean-field": guides.MeanField}')
    return {str(n): m if isinstance(m, Method) else Method(m) for n, m in methods.items()}


def _distinct(name: str, values: Any, minimum: int) -> tuple[int, ...]:
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of whole numbers, not {values!r}")
    found = [require_count(f"each of {name}", value, minimum=minimum) for value in values]
    if not found or len(set(found)) < len(found):
        raise ValueError(f"{name} must hold at least one number, and none twice, not {found}")
    return tuple(found)


def _table(cells: Mapping[tuple[str, str, int, int], Cell | None]) -> pd.DataFrame:
    labels = pd.DataFrame(cells.keys(), columns=["problem", "method", "n", "seed"])
    found = pd.DataFrame(cells.values()).reindex(columns=[*_NUMBERS, "converged", "note"])
    found = found.astype(dict.fromkeys(_NUMBERS, float) | {"converged": "boolean"})
    return labels.join(found.assign(note=[(cell or {}).get("note", "") for cell in cells.values()]))
