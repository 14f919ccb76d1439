"""The methods that the command compares, at settings that suit the model's size."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import click
from pyro.infer.autoguide import AutoLowRankMultivariateNormal, AutoMultivariateNormal

from ..diagnostics.comparison import Comparison, compare
from ..guides import Collapsed, Dropout, Flow, Implicit, MeanField, Tilted
from ..guides.output_layer import find_output_layer
from ..inference.nuts import nuts
from ..inference.svi import FitError, svi
from ..model.dataset import load_dataset
from ..model.parameters import Parameters
from ..posterior.base import Posterior
from .jobs import Job

GUIDES = {
    "mean-field": MeanField,
    "full-covariance": AutoMultivariateNormal,
    "low-rank": lambda model: AutoLowRankMultivariateNormal(model, rank=10, init_scale=0.02),
    "gaussian-flow": partial(Flow, base="gaussian"),
    "gamma-flow": partial(Flow, base="generalized_gamma"),
    "collapsed": Collapsed,
    "tilted": Tilted,
    "implicit": Implicit,
    "dropout": partial(Dropout, p=0.05),
}
MAX_FULL_COVARIANCE = 200
"""Latent values beyond which a low-rank covariance takes the full one's place."""
MAX_FULL_BATCH = 2000
BATCH_SIZE = 256
# A gradient's work, in rows times latent values.
LIGHT_WORK = 1e5
MAX_NUTS_WORK = 6e6


@dataclass(frozen=True)
class Plan:
    job: Job
    size: int
    rows: int
    separable: bool
    collapsible: bool

    @classmethod
    def of(cls, job: Job) -> "Plan":
        dataset, parameters = load_dataset(job.model, *job.train, Parameters(), 0)
        description, collapsible = dataset.description, False
        with suppress(ValueError), parameters.running(0):
            collapsible = bool(find_output_layer(description))
        separable = description.obstacle is None
        return cls(job, description.size, description.rows.count, separable, collapsible)

    @property
    def work(self) -> int:
        return self.size * self.rows

    def default_methods(self) -> list[str]:
        correlated = "full-covariance" if self.size <= MAX_FULL_COVARIANCE else "low-rank"
        guides = ["mean-field", correlated]
        if self.work <= LIGHT_WORK:
            guides += ["gaussian-flow", "gamma-flow"]
        if self.work <= MAX_NUTS_WORK:
            return [*guides, *["collapsed"] * self.collapsible, "nuts"]
        click.echo("NUTS would take long on this many rows; --method nuts runs it", err=True)
        return guides

    def fit(self, method: str, draws: int | None, seed: int) -> Posterior:
        model, (x, y) = self.job.model, self.job.train
        if method == "dropout":
            model = self.job.point_model or model
        if method != "nuts":
            in_batches = self.separable and self.rows > MAX_FULL_BATCH and method != "collapsed"
            batch_size = BATCH_SIZE if in_batches else None
            return svi(model, GUIDES[method](model), x, y, batch_size=batch_size, seed=seed)
        light = self.work <= LIGHT_WORK
        draws = draws or (1000 if light else 400)
        depth = 10 if light else 9
        return nuts(model, x, y, warmup=draws, draws=draws, max_tree_depth=depth, seed=seed)


def run_comparison(
    job: Job,
    methods: Sequence[str],
    seed: int,
    *,
    draws: int | None = None,
    anneal: bool | None = None,
) -> Comparison:
    """A method that fails is reported and left out, so that the others' work is not lost."""
    try:
        plan = Plan.of(job)
    except (TypeError, ValueError) as error:
        raise click.ClickException(str(error)) from error
    posteriors = {}
    for method in dict.fromkeys(methods or plan.default_methods()):
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*NOT CONVERGED")  # The verdict is printed.
                posteriors[method] = plan.fit(method, draws, seed)
        except (FitError, ValueError) as error:
            click.echo(f"{method} failed: {error}", err=True)
            continue
        click.echo(f"fitted {method} in {posteriors[method].diagnostics.seconds:.1f} s", err=True)
    if not posteriors:
        raise click.ClickException("no method could be fitted")
    return compare(
        posteriors,
        test=job.test,
        truth=job.truth,
        anneal=anneal,
        seed=seed,
        input_names=job.input_names,
        target_name=job.target_name,
    )
