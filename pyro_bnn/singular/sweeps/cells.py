"""Fit and score one method at one size, under several seeds."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...diagnostics.rows import to_numpy
from ...diagnostics.study import one_a_row
from ...inference.fit import Fit, FitError
from ...inference.nuts import nuts
from ...inference.planning import plan_fit
from ...model.snapshot import snapshot
from ...posterior.base import Posterior
from ...posterior.estimate import Estimate
from ...runtime import derive_seed, isolated
from ..problem import Problem
from .method import Method

Cell = dict[str, Any]
"""One row of the table, as plain numbers and text."""

# Thin, curved valleys need short steps.
_NUTS = {"chains": 2, "warmup": 500, "draws": 500, "target_accept": 0.95}
_BEFORE_ANNEALING = {"chains": 2, "warmup": 150, "draws": 100, "max_tree_depth": 7}
_TRAIN, _TEST, _GUIDE, _FIT, _SCORE = range(5)


@dataclass(frozen=True)
class Batch:
    """A seed fixes the data at each size, so all methods are fitted and tested on the same rows."""

    problem: Problem
    method: Method
    size: int
    seeds: tuple[int, ...]
    test_rows: int

    def train(self, seed: int) -> tuple[Any, Any]:
        return self.problem.data(self.size, seed=self._seed(seed, _TRAIN))

    def test(self, seed: int) -> tuple[Any, Any]:
        return self.problem.data(self.test_rows, seed=self._seed(seed, _TEST))

    def plan(self, seed: int) -> Fit:
        """The fit of a guide, not yet started."""
        (model,), factory = snapshot(self.problem.model), self.method.fit
        assert callable(factory)
        with isolated(self._seed(seed, _GUIDE)):
            guide = factory(model)
        options = self.method.options
        return plan_fit(model, guide, *self.train(seed), seed=self._seed(seed, _FIT), **options)

    def true_log_prob(self, data: tuple[Any, Any], rows: int) -> np.ndarray | None:
        if self.problem.true_log_prob is None:
            return None
        with isolated(0), torch.no_grad():
            return one_a_row(to_numpy(self.problem.true_log_prob(*data)), rows)

    def run(self) -> list[Cell]:
        """A cell for each seed."""
        started = time.perf_counter()
        cells = [self._score(*pair) for pair in zip(self.seeds, self._fits(), strict=True)]
        return [cell | {"seconds": (time.perf_counter() - started) / len(cells)} for cell in cells]

    def _seed(self, seed: int, stream: int) -> int:
        return derive_seed(seed, self.size, stream)

    def _fits(self) -> Iterator[Posterior | FitError]:
        if callable(self.method.fit):
            from ...inference.together import run_together  # This imports JAX.

            yield from run_together([self.plan(seed) for seed in self.seeds])
            return
        options = (_NUTS if self.method.fit == "nuts" else _BEFORE_ANNEALING) | self.method.options
        for seed in self.seeds:
            data, own = self.train(seed), self._seed(seed, _FIT)
            yield nuts(self.problem.model, *data, seed=own, progress=False, **options)

    def _score(self, seed: int, fit: Posterior | FitError) -> Cell:
        if isinstance(fit, FitError):
            return {"converged": False, "note": fit.posterior.diagnostics.verdict}
        if self.method.fit == "annealing":
            return self._free_energy(seed, fit)
        diagnostics = fit.diagnostics
        cell: Cell = {"steps": diagnostics.steps, "converged": diagnostics.converged}
        if diagnostics.converged is False:
            cell["note"] = diagnostics.verdict
        if self.method.fit != "nuts":  # A guide's figures are its own, converged or not.
            return self._free_energy(seed, fit) | self._predictions(seed, fit) | cell
        return cell | self._predictions(seed, fit) if diagnostics.converged else cell

    def _free_energy(self, seed: int, fit: Posterior) -> Cell:
        try:
            own = self._seed(seed, _SCORE)
            energy = fit.free_energy(draws=self.method.temperatures, seed=own, progress=False)
        except ValueError as error:
            return {"note": str(error)}
        if self.method.fit == "annealing" and energy.is_bound:
            return {"note": f"the annealing runs disagree, and give only {energy}"}
        cell, truth = _entry("free_energy", energy), self.true_log_prob(self.train(seed), self.size)
        if truth is None:
            return cell
        normalised = energy._replace(value=energy.value + float(truth.sum()))
        return cell | _entry("normalised_free_energy", normalised)

    def _predictions(self, seed: int, fit: Posterior) -> Cell:
        test = self.test(seed)
        log_prob = to_numpy(fit.log_prob(*test, seed=self._seed(seed, _SCORE)))
        cell = _entry("test_log_density", Estimate.of_mean(log_prob))
        truth = self.true_log_prob(test, self.test_rows)
        if truth is None:
            return cell
        return cell | _entry("generalisation_error", Estimate.of_divergence(truth - log_prob))


def _entry(name: str, estimate: Estimate) -> Cell:
    return {name: estimate.value, f"{name}_se": estimate.stderr}
