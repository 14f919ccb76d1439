"""The table's columns. To add one, write its function and list it in `columns_of`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..posterior.estimate import Estimate
from ..posterior.variational import GuidePosterior
from . import scores, selective
from .blank import Blank, refusal_as_blank
from .classes import uncertainty
from .fit import Fit
from .loo import MAX_PARETO_K, importance_k
from .output import Output
from .study import Study


@dataclass(frozen=True)
class Column:
    name: str
    cell: Callable[..., Estimate | float]
    """From the study and a fit to the value. It raises `Blank` with the reason for none."""
    meaning: str
    """A few words for the report."""
    has_error: bool = True


def columns_of(study: Study) -> Iterator[Column]:
    classes = [site for site, is_classes in study.outputs.items() if is_classes]
    numbers = [site for site in study.outputs if site not in classes]

    def per_output(column: Column, sites: Sequence[str]) -> list[Column]:
        columns = _per_site(column, sites)
        return (
            columns if len(study.outputs) > 1 else [replace(c, name=column.name) for c in columns]
        )

    def scored(score: Callable[[Output], Estimate], sites: list[str], meaning: str) -> list[Column]:
        cell = partial(on_test, score, sites is classes)
        return per_output(Column(score.__name__, cell, meaning), sites)

    has_truth = study.true_log_prob is not None
    yield Column("free_energy", free_energy, "-log evidence, or its bound; low is good")
    if has_truth:
        yield Column("normalised_free_energy", normalised_free_energy, "less the truth's own")
    if not all(getattr(fit.posterior, "trains_on_bound", True) for fit in study.fits):
        yield Column("training_objective", training_objective, "the loss; it is no bound")
    yield Column("variational_gap", variational_gap, "KL to the posterior; 0 is exact")
    yield Column("importance_bound", importance_bound, "a tighter bound; low is good")
    yield Column("importance_k", importance_pareto_k, "above 0.7, mass is missed", has_error=False)
    yield Column("test_log_density", test_log_density, "nats a test row; high is good")
    yield Column("generalisation_gap", generalisation_gap, "nats a row behind the reference")
    if has_truth:
        yield Column("generalisation_error", generalisation_error, "nats a row behind the truth")
    yield Column("elpd_loo", elpd_loo, "leave-one-out density of the model")
    yield Column("pareto_k", pareto_k, "above 0.7, leave-one-out fails", has_error=False)
    yield from scored(scores.coverage, numbers, "share in the 90% interval")
    yield from scored(scores.rmse, numbers, "error of the mean; low is good")
    yield from scored(scores.calibration_error, classes, "probability against frequency")
    yield from scored(scores.accuracy, classes, "share of right answers")
    yield from scored(scores.brier_score, classes, "squared error; low is good")
    yield from scored(selective.risk_area, classes, "error when abstaining; low is good")
    if study.ood is not None:
        yield from per_output(
            Column("ood_auroc", ood_auroc, "finds strange rows; 1 is best"), classes
        )
    yield from per_output(
        Column("distance", distance, "from the reference's predictions"), list(study.outputs)
    )
    for score, meaning in (
        (scores.mean_error, "in the reference's spreads; 0 is best"),
        (scores.spread_ratio, "to the reference's spread; 1 is best"),
    ):
        yield from _per_site(Column(score.__name__, partial(on_draws, score), meaning), study.sites)
    yield Column("seconds", seconds, "to fit, with compilation", has_error=False)
    yield Column("converged", converged, "by the method's own checks", has_error=False)


def _per_site(column: Column, sites: Sequence[str]) -> list[Column]:
    return [
        replace(column, name=f"{column.name}[{site}]", cell=partial(column.cell, site=site))
        for site in dict.fromkeys(sites)
    ]


def free_energy(study: Study, fit: Fit) -> Estimate:
    study.require_same_rows(fit)
    if fit.is_nuts:
        study.require_annealing(fit)
        if fit.free_energy.is_bound:
            raise Blank(f"the annealing runs disagree, and give only {fit.free_energy}")
    return fit.free_energy


def training_objective(study: Study, fit: Fit) -> Estimate:
    study.require_same_rows(fit)
    if not isinstance(fit.posterior, GuidePosterior) or fit.posterior.trains_on_bound:
        raise Blank("it has no objective but its free energy")
    if (saved := fit.saved("training_objective")) is not None:
        return saved
    with refusal_as_blank():
        return fit.posterior.training_objective(draws=fit.draws, seed=fit.seed)


def variational_gap(study: Study, fit: Fit) -> Estimate:
    """The true free energy comes from annealing, so it needs no converged chains."""
    exact = next((each for each in study.reference_first if each.is_nuts), None)
    if exact is None:
        raise Blank("the true free energy needs a NUTS fit")
    truth, own = free_energy(study, exact), free_energy(study, fit)
    if fit is exact:
        _ = fit.fitted  # Without its rows no other fit has a gap, and one zero would mislead.
        return Estimate(0.0, 0.0)
    study.require_same_model(fit, exact)
    return Estimate(own.value - truth.value, math.hypot(own.stderr, truth.stderr))


def normalised_free_energy(study: Study, fit: Fit) -> Estimate:
    estimate = free_energy(study, fit)
    return estimate._replace(value=estimate.value + study.true_rows(fit.fitted).sum())


def importance_bound(study: Study, fit: Fit) -> Estimate:
    study.require_same_rows(fit)
    return scores.importance_bound(fit.log_ratios)


def importance_pareto_k(study: Study, fit: Fit) -> float:
    _ = fit.fitted
    return importance_k(fit.log_ratios)


def test_log_density(study: Study, fit: Fit) -> Estimate:
    return Estimate.of_mean(fit.test_log_prob)


def generalisation_gap(study: Study, fit: Fit) -> Estimate:
    return Estimate.of_mean(-fit.test_log_prob + study.trusted_reference().test_log_prob)


def generalisation_error(study: Study, fit: Fit) -> Estimate:
    return Estimate.of_divergence(study.true_test_log_prob - fit.test_log_prob)


def elpd_loo(study: Study, fit: Fit) -> Estimate:
    study.require_same_rows(fit)
    elpd, shapes = fit.loo
    if failed := int((shapes > MAX_PARETO_K).sum()):
        raise Blank(f"Pareto k exceeds {MAX_PARETO_K} for {failed:,} of {len(elpd):,} rows")
    return Estimate.of_mean(elpd * len(elpd))


def pareto_k(study: Study, fit: Fit) -> float:
    return float(fit.loo.pareto_k.max())


def on_test(
    score: Callable[[Output], Estimate], classes: bool, study: Study, fit: Fit, site: str
) -> Estimate:
    fit.require_test()
    output = fit.output(site)
    if output.is_classes != classes:
        raise Blank(f"its model predicts {'classes' if output.is_classes else 'numbers'}")
    return score(output)


def ood_auroc(study: Study, fit: Fit, site: str) -> Estimate:
    if not fit.prediction(site).is_classes:
        raise Blank("its model predicts numbers")
    both = fit.prediction(site), fit.strange(site)
    return selective.auroc_between(*(uncertainty(p, "entropy", per_element=False) for p in both))


def distance(study: Study, fit: Fit, site: str) -> Estimate:
    reference = study.trusted_reference()
    if study.test is None:
        study.require_same_rows(fit)
    return scores.distance(fit.output(site), reference.output(site))


def on_draws(
    score: Callable[[np.ndarray, np.ndarray], Estimate], study: Study, fit: Fit, site: str
) -> Estimate:
    reference = study.trusted_reference()
    return score(fit.site_draws(site), reference.site_draws(site))


def seconds(study: Study, fit: Fit) -> float:
    if fit.diagnostics.seconds is None:
        raise Blank("it was not fitted here")
    return fit.diagnostics.seconds


def converged(study: Study, fit: Fit) -> float:
    if fit.diagnostics.converged is None:
        raise Blank(fit.diagnostics.verdict)
    return float(fit.diagnostics.converged)
