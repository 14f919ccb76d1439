"""The methods that the command fits, at settings that suit the model's size."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from pyro.infer.autoguide import (
    AutoDelta,
    AutoLowRankMultivariateNormal,
    init_to_value,
)
from torch import Tensor

from ..compile.cache import cache_compilations
from ..diagnostics.comparison import Comparison, compare
from ..guides import Collapsed, Dropout, Flow, FullCovariance, Implicit, MeanField, PerUnit, Tilted
from ..guides.collapsed import MAX_FULL_COVARIANCE
from ..guides.output_layer import is_cheap_to_collapse
from ..inference.laplace import laplace
from ..inference.nuts import nuts
from ..inference.svi import FitError, svi
from ..model.dataset import load_dataset
from ..model.description import Description
from ..model.parameters import Parameters
from ..posterior.base import Posterior
from .jobs import Job
from .process import tell

GUIDES: dict[str, Callable[..., Any]] = {
    "mean-field": MeanField,
    "per-unit": PerUnit,
    "full-covariance": FullCovariance,
    "low-rank": lambda model: AutoLowRankMultivariateNormal(model, rank=10, init_scale=0.02),
    "gaussian-flow": partial(Flow, base="gaussian"),
    "gamma-flow": partial(Flow, base="generalized_gamma"),
    "collapsed": Collapsed,
    "tilted": Tilted,
    "implicit": Implicit,
    "dropout": partial(Dropout, p=0.05),
}
COSTLY = ("full-covariance", "gaussian-flow", "gamma-flow", "implicit")
COSTLY_STEPS = 3000
"""On a larger network these would go on gaining a little for minutes."""
START_STEPS = 500
TABLE_DROPOUT = {"output.weight": 0.01}
MAX_FULL_BATCH = 2000
BATCH_SIZE = 256
MAX_VALIDATION_ROWS = 2000
# A gradient's work, in rows times latent values.
LIGHT_WORK = 1e5
MEDIUM_WORK = 1e6
MAX_NUTS_WORK = 6e6


@dataclass(frozen=True)
class Plan:
    job: Job
    description: Description
    collapses: bool

    @classmethod
    def of(cls, job: Job) -> "Plan":
        cache_compilations()
        dataset, parameters = load_dataset(job.model, *job.train, Parameters(), 0)
        with parameters.running(0):
            return cls(job, dataset.description, is_cheap_to_collapse(dataset.description))

    @property
    def work(self) -> int:
        return self.description.size * self.description.rows.count

    @property
    def recommended(self) -> str:
        if self.job.has_classes:
            return "laplace"
        return "collapsed" if self.collapses else "per-unit"

    def default_methods(self) -> list[str]:
        small = self.description.size <= MAX_FULL_COVARIANCE
        methods = ["mean-field", "full-covariance" if small else "per-unit"]
        if self.job.point_model is not None:
            methods.append("laplace")
        elif self.work <= LIGHT_WORK:
            methods += ["gaussian-flow", "gamma-flow"]
        if self.recommended == "collapsed":
            methods.append("collapsed")
        if self.work <= MAX_NUTS_WORK:
            return [*methods, "nuts"]
        self.note("NUTS would take long on this many rows and weights; --method nuts runs it")
        return methods

    def note(self, line: str) -> None:
        self.job.notes.append(line)
        tell(line)

    def fit(
        self, method: str, draws: int | None, seed: int, checkpoint: Path | None = None
    ) -> Posterior:
        """It does not warn of a fit that has not converged: the caller prints the verdict."""
        started = time.perf_counter()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*NOT CONVERGED")
            fit = self._fit(method, draws, {"seed": seed, "checkpoint": checkpoint})
        # Its time includes any fits that it started from. No one else holds it yet.
        fit._diagnostics = replace(fit.diagnostics, seconds=time.perf_counter() - started)
        return fit

    def _fit(self, method: str, draws: int | None, options: dict[str, Any]) -> Posterior:
        model, (x, y) = self.job.model_for(method), self.job.train
        if method == "nuts":
            return nuts(model, x, y, **self._nuts_settings(draws), **options)
        if method == "laplace":
            return self._laplace(model, options)
        if method == "dropout" and self.job.units:
            guide = Dropout(model, p=TABLE_DROPOUT, init_loc=self._start(model))
            return self._stopped_early(model, guide, options)
        if self.job.units and self.collapses and method not in ("collapsed", "low-rank"):
            # On its own, such a guide may leave the mean's errors to the varying noise.
            start = svi(model, Collapsed(model), x, y, steps=START_STEPS, seed=options["seed"])
            options = options | {"init": start}
        if method in COSTLY and self.description.size > MAX_FULL_COVARIANCE:
            options = options | {"steps": COSTLY_STEPS}
        return self._svi(model, GUIDES[method](model), self.job.train, options)

    def _svi(self, model: Any, guide: Any, rows: Any, options: dict[str, Any]) -> Posterior:
        many = self.description.obstacle is None and self.description.rows.count > MAX_FULL_BATCH
        batch_size = BATCH_SIZE if many and not isinstance(guide, Collapsed) else None
        return svi(model, guide, *rows, batch_size=batch_size, **options)

    def _start(self, model: Any) -> dict[str, Tensor]:
        """The network's weights, and noise that explains all, which a fit must then improve on."""
        net = model.copy_network()
        noise = {} if self.job.has_classes else {"noise_scale": net.y_units[1]}
        return {name: weight.detach() for name, weight in net.named_parameters()} | noise

    def _stopped_early(self, model: Any, guide: Any, options: dict[str, Any]) -> Posterior:
        """Point weights may fit a table's noise, so a seventh of its rows say when to stop."""
        order = np.random.default_rng(options["seed"]).permutation(self.description.rows.count)
        parts = np.split(order, [min(len(order) // 7 + 1, MAX_VALIDATION_ROWS)])
        held, rest = (tuple(column[part] for column in self.job.train) for part in parts)
        # A noisy table is overfitted before a long fit's first review, so a short one competes.
        lengths = {"steps": 3000}, {"steps": 200, "checkpoint": None}
        fits = [self._svi(model, guide, rest, options | {"validation": held} | n) for n in lengths]
        return max(fits, key=lambda fit: float(fit.log_prob(*held, draws=100, seed=0).mean()))

    def _laplace(self, model: Any, options: dict[str, Any]) -> Posterior:
        if self.job.point_model is None:
            raise ValueError("the command fits it to tables alone")
        guide = AutoDelta(model, init_loc_fn=init_to_value(values=self._start(model)))
        trained = self._stopped_early(model, guide, options).sample(1, seed=0)
        return laplace(model, *self.job.train, at={n: trained[n][0] for n in model.weight_names})

    def _nuts_settings(self, draws: int | None) -> dict[str, Any]:
        if self.description.size <= MAX_FULL_COVARIANCE and self.work <= LIGHT_WORK:
            return {"warmup": draws or 1000, "draws": draws or 1000}
        # No chain crosses a larger network's posterior in time, so several short ones cover more.
        draws = draws or (150 if self.work <= MEDIUM_WORK else 100)
        return {
            "chains": 8 if self.work <= MEDIUM_WORK else 4,
            "warmup": draws,
            "draws": draws,
            "max_tree_depth": 8,
            "dtype": next(iter(self.description.latents.values())).typical.dtype,
        }


def run_comparison(
    job: Job,
    methods: Sequence[str],
    seed: int,
    *,
    draws: int | None = None,
    anneal: bool | None = None,
) -> tuple[Comparison, bool]:
    """The comparison, and whether Ctrl-C cut it short.

    A method that fails or is stopped is reported and left out, so that the others' work is kept.
    """
    try:
        plan = Plan.of(job)
    except (TypeError, ValueError) as error:
        raise click.ClickException(str(error)) from error
    posteriors: dict[str, Posterior] = {}
    stopped = False
    for method in dict.fromkeys(methods or plan.default_methods()):
        try:
            posteriors[method] = plan.fit(method, draws, seed)
        except (FitError, MemoryError, ValueError) as error:
            plan.note(f"{method} failed: {str(error) or 'there is not enough memory'}")
            continue
        except KeyboardInterrupt:
            if not posteriors:
                raise
            plan.note(f"Ctrl-C stopped {method}, so only the fits before it are compared")
            stopped = True
            break
        tell(f"fitted {method} in {posteriors[method].diagnostics.seconds:.1f} s")
    if not posteriors:
        raise click.ClickException("no method could be fitted")
    comparison = compare(
        posteriors,
        test=job.test,
        truth=job.truth,
        anneal=anneal,
        seed=seed,
        input_names=job.input_names,
        target_name=job.target_name,
    )
    return comparison, stopped
