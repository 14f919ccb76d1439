"""What `compare` was given, checked: the fits, their reference, and the truth."""

import difflib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from torch.utils.data import DataLoader

from ..model.data import copy_inputs
from ..model.dataset import Dataset, split_pair
from ..posterior.base import Posterior
from ..runtime import require_count, resolve_seed
from .blank import Blank
from .fit import Fit
from .rows import log_joint, over_blocks, to_numpy

MAX_ANNEALED_WORK = 50_000
"""Rows times latent values, up to which the true free energy is estimated by default."""


class Truth(Protocol):
    """The part of a `singular.Problem` that a comparison reads."""

    @property
    def true_log_prob(self) -> Callable[[Any, Any], Any] | None: ...


class Study:
    def __init__(
        self,
        posteriors: Mapping[str, Posterior],
        *,
        test: Any,
        ood: Any,
        reference: str | Posterior | None,
        sites: Iterable[str],
        truth: Truth | None,
        anneal: bool | None,
        draws: int | None,
        seed: int | None,
        input_names: Sequence[str] | None,
        target_name: str | None,
    ) -> None:
        named, chosen = _with_reference(_checked(posteriors), reference)
        if truth is not None and not hasattr(truth, "true_log_prob"):
            raise TypeError(f"truth must be a singular.Problem, not a {type(truth).__name__}")
        self.true_log_prob = None if truth is None else truth.true_log_prob
        self.test = None if test is None else _copied(test)
        self.ood = copy_inputs(ood)
        draws = None if draws is None else require_count("draws", draws, minimum=2)
        seed = resolve_seed(seed)
        self.fits = [
            Fit(name, each, self.test, draws, seed, self.ood) for name, each in named.items()
        ]
        self.reference = next((fit for fit in self.fits if fit.name == chosen), None)
        self.sites = _names(sites)
        self.input_names = None if input_names is None else _names(input_names)
        self.target_name = target_name
        self.anneal = anneal
        self._check_sites()
        self._check_test()
        self._check_ood()

    @property
    def predicted(self) -> str:
        """Which rows the predictions are at."""
        return "fitted" if self.test is None else "test"

    @property
    def reference_first(self) -> list[Fit]:
        return sorted(self.fits, key=lambda fit: fit is not self.reference)

    def trusted_reference(self) -> Fit:
        if self.reference is None:
            raise Blank("there is no reference: add a NUTS fit, or pass reference=")
        if self.reference.diagnostics.converged is False:
            raise Blank(f"the reference {self.reference.name!r} has not converged")
        return self.reference

    @cached_property
    def anchor(self) -> Fit | None:
        """The fit whose rows the others must share: the reference, or the first with any."""
        having = (fit for fit in self.reference_first if fit.dataset and not fit.is_prior)
        return next(having, None)

    def require_same_rows(self, fit: Fit) -> None:
        """Quantities of the fitted rows are comparable only between fits to the same rows."""
        anchor = self.anchor or next((f for f in self.reference_first if f.row_summary), fit)
        if not fit.has_rows_of(anchor):
            raise Blank(f"it was fitted to other rows than {anchor.name!r}, so is not comparable")

    def require_same_model(self, fit: Fit, other: Fit) -> None:
        """Two models are taken as one if they give one draw of the fit the same log density."""
        draw = {name: value[0] for name, value in fit.posterior.sample(1, seed=fit.seed).items()}
        shapes = [
            {name: site.typical.shape for name, site in each.fitted.description.latents.items()}
            for each in (fit, other)
        ]
        if shapes[0] != shapes[1] or not math.isclose(
            log_joint(fit.fitted, fit.posterior.parameters, draw),
            log_joint(other.fitted, other.posterior.parameters, draw),
            rel_tol=1e-5,
            abs_tol=1e-3,
        ):
            raise Blank(f"it is the fit of another model than {other.name!r}")

    def require_annealing(self, fit: Fit) -> None:
        if fit.saved("free_energy") is not None:
            return
        description = fit.fitted.description
        if self.anneal is False:
            raise Blank("annealing was turned off")
        if self.anneal is None and description.size * description.rows.count > MAX_ANNEALED_WORK:
            raise Blank("annealing a model of this size takes minutes; turn on the option anneal")

    @cached_property
    def outputs(self) -> dict[str, bool]:
        """Each observed site that has rows, and whether it holds classes."""
        found: dict[str, bool] = {}
        for fit in self.reference_first:
            with suppress(Blank):
                for site in fit.targets:
                    if site not in found:
                        found[site] = fit.predict(site, 1).is_classes
        return found

    @cached_property
    def true_test_log_prob(self) -> np.ndarray:
        fit = self.anchor or self.fits[0]
        x, y = fit.require_test()
        if isinstance(x, DataLoader):
            return self.true_rows(fit.rows)
        assert self.true_log_prob is not None
        return one_a_row(to_numpy(self.true_log_prob(x, y)), len(fit.test_log_prob))

    def true_rows(self, dataset: Dataset) -> np.ndarray:
        """Each row's log density under the truth."""
        assert self.true_log_prob is not None
        keywords = self.test is not None and isinstance(self.test[0], Mapping)
        values = over_blocks(self.true_log_prob, dataset, keywords=keywords)
        return one_a_row(values, dataset.description.rows.count)

    def _check_sites(self) -> None:
        if not self.sites:
            return
        fits = self.fits if self.reference is None else [self.reference]
        known = {name for fit in fits for name in fit.sizes}
        for site in self.sites:
            if site not in known:
                nearest = difflib.get_close_matches(site, known, cutoff=0)
                raise ValueError(f"sites names {site!r}, which is not drawn; nearest are {nearest}")

    def _check_test(self) -> None:
        if self.test is None:
            return
        failed = []
        for fit in self.fits:
            try:
                scores = fit.posterior.log_prob(*self.test, draws=1, seed=fit.seed)
                with suppress(Blank):
                    _ = fit.targets
            except (IndexError, RuntimeError, TypeError, ValueError) as error:
                raise ValueError(f"{fit.name!r} cannot score the test rows: {error}") from error
            failed.append(set(np.flatnonzero(np.isnan(to_numpy(scores)))))
        if rows := set.intersection(*failed):
            raise ValueError(f"the test row {min(rows)} scores NaN; drop or mask missing values")

    def _check_ood(self) -> None:
        if self.ood is None:
            return
        if self.test is None:
            raise ValueError("ood is told apart from the test rows, so pass test=(x, y) too")
        sites = [site for site, is_classes in self.outputs.items() if is_classes]
        if not sites:
            raise ValueError("ood needs a classifier, but no posterior predicts classes")
        for fit in self.fits:
            try:
                with suppress(Blank):
                    for site in (site for site in sites if site in fit.targets):
                        fit.posterior.predict(self.ood, site=site, draws=1, seed=fit.seed)
            except (IndexError, RuntimeError, TypeError, ValueError) as error:
                raise ValueError(f"{fit.name!r} cannot predict at ood: {error}") from error


def _checked(posteriors: Mapping[str, Posterior]) -> dict[str, Posterior]:
    if not isinstance(posteriors, Mapping):
        raise TypeError(
            f"posteriors must be a dict from name to Posterior, not a {type(posteriors).__name__}"
        )
    if not posteriors:
        raise ValueError("posteriors is empty: there is nothing to compare")
    for name, posterior in posteriors.items():
        if not isinstance(name, str):
            raise TypeError(f"the names in posteriors must be strings, not {name!r}")
        if not isinstance(posterior, Posterior):
            raise TypeError(f"{name!r} is a {type(posterior).__name__}, not a Posterior")
    return dict(posteriors)


def _with_reference(
    named: dict[str, Posterior], reference: str | Posterior | None
) -> tuple[dict[str, Posterior], str | None]:
    """The posteriors, among them the reference, and its name."""
    if reference is None:
        runs = [name for name, each in named.items() if each.diagnostics.method == "nuts"]
        return named, max(runs, key=lambda n: bool(named[n].diagnostics.converged), default=None)
    if isinstance(reference, Posterior):
        name = next((name for name, each in named.items() if each is reference), "reference")
        if named.get(name, reference) is not reference:
            raise ValueError("another posterior is named 'reference'; add the reference by name")
        return named | {name: reference}, name
    if not isinstance(reference, str) or reference not in named:
        raise ValueError(f"reference must be a Posterior or one of {[*named]}, not {reference!r}")
    return named, reference


def _copied(test: Any) -> tuple[Any, Any]:
    x, y = split_pair("test", test)
    if y is None and not isinstance(x, DataLoader):
        raise ValueError("test needs its targets: pass test=(x, y)")
    return copy_inputs(x), copy_inputs(y)


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names]


def one_a_row(values: np.ndarray, rows: int) -> np.ndarray:
    if values.size != rows:
        raise ValueError(
            f"true_log_prob must give one value for each of {rows} rows, not shape {values.shape}"
        )
    return values.reshape(rows)
