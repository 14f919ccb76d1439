"""The methods that the command fits, at settings that suit the model's size."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pyro.infer.autoguide import AutoLowRankMultivariateNormal

from ..compile.cache import cache_compilations
from ..guides import Collapsed, Dropout, Flow, FullCovariance, Implicit, MeanField, PerUnit, Tilted
from ..guides.collapsed import MAX_FULL_COVARIANCE
from ..guides.output_layer import is_cheap_to_collapse
from ..inference.nuts import nuts
from ..inference.svi import svi
from ..model.dataset import load_dataset
from ..model.parameters import Parameters
from ..posterior.base import Posterior
from .jobs import Job
from .options import Settings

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
MAX_FULL_BATCH = 2000
BATCH_SIZE = 256
# A gradient's work, in rows times latent values.
LIGHT_WORK = 1e5
MEDIUM_WORK = 1e6
MAX_NUTS_WORK = 6e6


class Plan:
    """Which methods suit a job, and how each is fitted to it."""

    def __init__(self, job: Job, settings: Settings) -> None:
        cache_compilations()
        dataset, parameters = load_dataset(job.model, *job.train, Parameters(), 0)
        self.job, self.settings, self.description = job, settings, dataset.description
        self.work = self.description.size * self.description.rows.count
        self.is_small = self.description.size <= MAX_FULL_COVARIANCE
        with parameters.running(0):
            self.collapses = is_cheap_to_collapse(self.description)

    def default_methods(self) -> list[str]:
        methods = ["mean-field", "full-covariance" if self.is_small else "per-unit"]
        methods += self._rivals()
        if self.collapses:
            methods.append("collapsed")
        return [*methods, "nuts"] if self.work <= MAX_NUTS_WORK else methods

    def fit(self, method: str, checkpoint: Path | None = None) -> Posterior:
        """It does not warn of a fit that has not converged: the caller prints the verdict."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*NOT CONVERGED")
            return self._fit(method, checkpoint)

    def _rivals(self) -> list[str]:
        """The defaults that depend on the kind of job."""
        return ["gaussian-flow", "gamma-flow"] if self.work <= LIGHT_WORK else []

    def _start(self, method: str) -> Posterior | None:
        """The fit that a guide starts from."""
        return None

    def _fit(self, method: str, checkpoint: Path | None) -> Posterior:
        if method == "nuts":
            return self._nuts(checkpoint)
        model, rows = self.job.model, self.job.train
        usual = COSTLY_STEPS if method in COSTLY and not self.is_small else None
        options = {"init": self._start(method), "steps": self.settings.steps or usual}
        return self._svi(model, GUIDES[method](model), rows, checkpoint=checkpoint, **options)

    def _svi(self, model: Any, guide: Any, rows: Any, **options: Any) -> Posterior:
        many = self.description.obstacle is None and self.description.rows.count > MAX_FULL_BATCH
        batch_size = BATCH_SIZE if many and not isinstance(guide, Collapsed) else None
        return svi(model, guide, *rows, batch_size=batch_size, seed=self.settings.seed, **options)

    def _nuts(self, checkpoint: Path | None) -> Posterior:
        draws = 1000
        options: dict[str, Any] = {"seed": self.settings.seed, "checkpoint": checkpoint}
        if not self.is_small or self.work > LIGHT_WORK:
            # No chain crosses a larger network's posterior in time. Several short ones cover more.
            chains, draws = (8, 150) if self.work <= MEDIUM_WORK else (4, 100)
            dtype = next(iter(self.description.latents.values())).typical.dtype
            options |= {"chains": chains, "max_tree_depth": 8, "dtype": dtype}
        if self.settings.target_accept is not None:
            options["target_accept"] = self.settings.target_accept
        draws = self.settings.draws or draws
        return nuts(self.job.model, *self.job.train, warmup=draws, draws=draws, **options)


def advice(method: str, fit: Posterior) -> list[str]:
    """For a fit that has not converged, the options of the command that may help."""
    facts = fit.diagnostics
    if facts.converged is not False:
        return []
    assert facts.steps is not None
    if method != "nuts":
        longer = f"--steps {2 * facts.steps} doubles the fit, but then nothing judges it"
        return [f"{method} has not converged; {longer}"]
    shorter = ", and a higher --target-accept makes divergences rarer" * bool(facts.divergences)
    return [f"nuts has not converged; --draws {facts.steps} doubles its chains' length{shorter}"]
