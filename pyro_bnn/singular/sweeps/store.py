"""Finished cells on disk, each under a digest of all that went into it."""

import json
import os
from pathlib import Path
from typing import Any

import torch

from ...model.dataset import load_dataset
from ...model.parameters import Parameters
from ...model.sites import run, total_log_prob
from ...model.snapshot import snapshot
from ...storage import replace_file
from .cells import Batch, Cell
from .digest import digest_of, installation


def cell_keys(batch: Batch) -> dict[int, str]:
    """The key of each seed's cell.

    The code's digest sees an edit to a branch that is seldom taken. The data and one run of the
    model and guide see what lies outside the code, such as a file that it reads.
    """
    problem = batch.problem
    code = digest_of(installation(), problem.model, batch.method, torch.get_default_dtype())
    behaviour, keys = probe(batch), {}
    for seed in batch.seeds:
        data = batch.train(seed), batch.test(seed)
        if digest_of(data[0]) != digest_of(batch.train(seed)):
            raise ValueError(
                "simulate gives other rows each time under one seed; draw from torch's generator"
            )
        truths = list(map(batch.true_log_prob, data, (batch.size, batch.test_rows)))
        keys[seed] = digest_of(code, behaviour, seed, batch.size, data, truths)
    return keys


def probe(batch: Batch) -> Any:
    """Numbers from one seeded run. It raises whatever would stop the fit from starting."""
    if callable(batch.method.fit):
        training = batch.plan(0).training
        with training.parameters.running(0), torch.no_grad():
            return training.parameters.values, training.terms(training.batches.next())
    (model,) = snapshot(batch.problem.model)
    dataset, parameters = load_dataset(model, *batch.train(0), Parameters(), 0)
    with parameters.running(0), torch.no_grad():
        return [total_log_prob(msg) for msg in run(model, dataset.data).values()]


class Store:
    """Without a folder it keeps nothing."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self.folder = None if folder is None else Path(folder) / "cells"
        if self.folder is not None:
            self.folder.mkdir(parents=True, exist_ok=True)

    def read(self, key: str) -> Cell | None:
        if self.folder is None:
            return None
        try:
            return json.loads((self.folder / f"{key}.json").read_bytes())
        except (FileNotFoundError, ValueError):  # A damaged cell is computed again.
            return None

    def write(self, key: str, cell: Cell) -> None:
        if self.folder is not None:
            replace_file(self.folder / f"{key}.json", json.dumps(cell).encode())
