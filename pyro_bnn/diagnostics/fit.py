"""One posterior in a comparison, with what several columns and plots share."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..guides.dropout.model import KEY
from ..model.dataset import Dataset, load_dataset
from ..model.fingerprint import fingerprint
from ..model.sites import Message, row_log_prob
from ..posterior.base import Posterior
from ..posterior.ensemble import Ensemble
from ..posterior.estimate import Estimate
from ..posterior.evaluation import Evaluation, concatenate
from ..posterior.prediction import Prediction
from ..posterior.saving.rows import difference, summarise
from .blank import Blank, refusal_as_blank
from .classes import class_output, with_targets
from .loo import Loo, psis_loo
from .output import Output
from .rows import as_rows, observed_axes, observed_values, to_numpy

KEPT_ELEMENTS = 2**24
"""Draws are cut down until those held at once have about this many elements."""
INTERVAL_DRAWS = 500
MAX_LOO_ROWS = 100_000
_SITE_DRAWS = 2000
_NOISE_DRAWS = 100


class Fit:
    """Predictions are at the test rows, or without any at the rows that were fitted."""

    def __init__(
        self,
        name: str,
        posterior: Posterior,
        test: tuple[Any, Any] | None,
        draws: int | None,
        seed: int,
        ood: Any = None,
    ) -> None:
        self.name, self.posterior, self.test = name, posterior, test
        self.draws, self.seed, self.ood = draws, seed, ood
        self.diagnostics = posterior.diagnostics
        self._outputs: dict[str, Output] = {}
        self._predictions: dict[str, Prediction] = {}
        self._strange: dict[str, Prediction] = {}

    @property
    def label(self) -> str:
        """The name as it is shown: an unconverged fit is marked everywhere."""
        return self.name + (" (NOT CONVERGED)" if self.diagnostics.converged is False else "")

    @property
    def account(self) -> str:
        """How it was fitted, and whether that converged."""
        facts = self.diagnostics
        steps = None if facts.steps is None else f"{facts.steps:,} steps"
        how = ", ".join(filter(None, [facts.method, facts.engine, steps]))
        why = f". Not compiled: {facts.engine_reason}" if facts.engine_reason else ""
        return f"{how}; {facts.verdict}{why}"

    @property
    def is_prior(self) -> bool:
        return self.diagnostics.method == "prior"

    @property
    def is_nuts(self) -> bool:
        return self.diagnostics.method == "nuts"

    @property
    def is_ensemble(self) -> bool:
        return isinstance(self.posterior, Ensemble)

    @cached_property
    def is_guide(self) -> bool:
        return self.posterior.guide is not None

    @cached_property
    def dataset(self) -> Dataset | None:
        try:
            return self.posterior.dataset
        except ValueError:
            return None

    @property
    def fitted(self) -> Dataset:
        """The rows that were fitted."""
        if self.is_prior:
            raise Blank("the prior is fitted to no rows")
        with refusal_as_blank():
            return self.posterior.dataset

    @cached_property
    def fingerprint(self) -> tuple[str, ...]:
        return fingerprint(self.fitted)

    @property
    def row_summary(self) -> dict[str, Any] | None:
        """For a fit that was loaded without its rows, what its file recognises them by."""
        outline = self.posterior._outline
        return None if outline is None or self.is_prior else outline.summary

    def has_rows_of(self, other: "Fit") -> bool:
        if (saved := self.row_summary) is None:
            return self.fingerprint == other.fingerprint
        return not difference(saved, other.row_summary or summarise(other.fitted, saved["read"]))

    def saved(self, name: str) -> Estimate | None:
        """An estimate from the file of a fit that lacks the rows to make a new one."""
        return None if self.row_summary is None else self.posterior._estimates.most_precise(name)

    def count(self, most: int) -> int:
        """How many draws to use where `most` are enough: whole chains' shares, none twice."""
        limits = [most, self.draws or most]
        if self.dataset is not None and not (self.is_guide and self.draws):
            limits.append(self.posterior.evaluation(draws=None, seed=self.seed).count)
        posterior = self.posterior
        unit = posterior.even_draws if isinstance(posterior, Ensemble) else posterior.chains
        return max(min(limits) // unit, 1) * unit

    @cached_property
    def rows(self) -> Dataset:
        """The rows that are predicted, with their targets."""
        if self.test is None:
            return self.fitted
        with refusal_as_blank():
            fitted = self.posterior.dataset
        outputs, parameters = observed_axes(fitted), self.posterior.parameters
        return load_dataset(fitted.model, *self.test, parameters, self.seed, outputs=outputs)[0]

    @cached_property
    def targets(self) -> dict[str, np.ndarray]:
        """The value of each observed site at the rows that are predicted."""
        if self.dataset is not None or self.test is None or isinstance(self.test[0], DataLoader):
            values = observed_values(self.rows, self.posterior.parameters)
            # A prior made without `y` may take a site that the test rows observe for a latent.
            own = observed_axes(self.posterior.dataset)
            return {site: value for site, value in values.items() if site in own}
        x, y = self.test
        if isinstance(y, Mapping) and len(y) > 1:
            return {name: to_numpy(value) for name, value in y.items()}
        (value,) = y.values() if isinstance(y, Mapping) else [y]
        with refusal_as_blank():
            return {self.posterior.predict(x, draws=1, seed=self.seed).site: to_numpy(value)}

    def predict(self, site: str, draws: int | None) -> Prediction:
        if site not in self.targets and self.dataset is None:
            raise Blank("without data=(x, y), the keys of y must be the names of the sites")
        if site not in self.targets:
            raise Blank(f"it does not observe {site!r}")
        if self.test is None:
            return self.posterior.predict_fitted(site, draws=draws, seed=self.seed)
        with refusal_as_blank():
            return self.posterior.predict(self.test[0], site=site, draws=draws, seed=self.seed)

    def prediction(self, site: str) -> Prediction:
        """With the comparison's own number of draws."""
        if site not in self._predictions:
            self._predictions[site] = self.predict(site, self.draws)
        return self._predictions[site]

    def strange(self, site: str) -> Prediction:
        """The prediction at the inputs from outside the distribution."""
        if site not in self._strange:
            options: dict[str, Any] = {"site": site, "draws": self.draws, "seed": self.seed}
            self._strange[site] = self.posterior.predict(self.ood, **options)
        return self._strange[site]

    def evaluation(self, draws: int | None) -> Evaluation:
        """The model at the rows that are predicted, with their targets."""
        posterior = self.posterior
        if self.test is None:
            return posterior.evaluation(draws=draws, seed=self.seed)
        return posterior._on_new_rows(posterior._model, *self.test, draws=draws, seed=self.seed)

    def by_row(self, site: str, values: Any) -> np.ndarray:
        """Values in the shape of `site` as (row, element)."""
        return as_rows(values, 0 if self.dataset is None else observed_axes(self.rows)[site])

    def output(self, site: str) -> Output:
        if site not in self._outputs:
            self._outputs[site] = self._summarise(site)
        return self._outputs[site]

    def _summarise(self, site: str) -> Output:
        prediction = self.prediction(site)
        effective_draws = min([prediction.draws, *self.diagnostics.ess.values()])
        x, y = self.test or (None, None)
        if prediction.is_classes and self.dataset is None:  # Only the model knows what it masks.
            with refusal_as_blank():
                return with_targets(prediction, y)
        if prediction.is_classes:
            return class_output(prediction, self.targets[site], effective_draws)
        pit = to_numpy(self.predict(site, self.count(INTERVAL_DRAWS)).cdf(x if y is None else y))
        target = np.where(np.isnan(pit), np.nan, self.targets[site].reshape(pit.shape))
        return Output(
            mean=self.by_row(site, prediction.mean),
            spread=self.by_row(site, prediction.epistemic.sqrt()),
            target=self.by_row(site, target),
            pit=self.by_row(site, pit),
            is_classes=False,
            effective_draws=effective_draws,
        )

    def require_test(self) -> tuple[Any, Any]:
        if self.test is None:
            raise Blank("there are no test rows: pass test=(x, y)")
        return self.test

    @cached_property
    def test_log_prob(self) -> np.ndarray:
        x, y = self.require_test()
        return to_numpy(self.posterior.log_prob(x, y, draws=self.draws, seed=self.seed))

    @cached_property
    def test_noise(self) -> float:
        """The Monte Carlo error of the mean of `test_log_prob`, to first order.

        All rows share their draws, so more test rows do not shrink it.
        """
        if self.posterior.default_method != "sampling":
            return 0.0
        evaluation = self.evaluation(self.count(_NOISE_DRAWS))
        axes = evaluation.description.scored_axes

        def read(sites: dict[str, Message]) -> dict[str, torch.Tensor]:
            return {"rows": row_log_prob(sites, axes)}

        blocks = (concatenate(each)["rows"] for each in evaluation.blocks(read, evaluation.count))
        weights = sum(to_numpy(block.softmax(0).nansum(1)) for block in blocks)
        spread = float(np.std(weights)) * evaluation.count / len(self.test_log_prob)
        used = self.evaluation(self.draws).count
        return spread / math.sqrt(min([used, *self.diagnostics.ess.values()]))

    @cached_property
    def free_energy(self) -> Estimate:
        if (saved := self.saved("free_energy")) is not None:
            return saved
        draws = self.draws if self.is_guide else None
        with refusal_as_blank():
            return self.posterior.free_energy(draws=draws, seed=self.seed, progress=False)

    @cached_property
    def log_ratios(self) -> np.ndarray:
        """`log q - log p` at each draw."""
        with refusal_as_blank():
            return to_numpy(self.posterior.free_energy_terms(draws=self.draws, seed=self.seed)[0])

    @cached_property
    def loo(self) -> Loo:
        rows = self.fitted.description.rows.count
        if self.is_ensemble:
            raise Blank("an ensemble has no density to correct its draws with")
        if rows > MAX_LOO_ROWS:
            raise Blank(f"leave-one-out is limited to {MAX_LOO_ROWS:,} rows")
        draws, ratios = self.count(max(KEPT_ELEMENTS // rows, 400)), None
        with refusal_as_blank():
            if self.is_guide:
                ratios = to_numpy(self.posterior.free_energy_terms(draws=draws, seed=self.seed)[0])
            log_likelihood = self.posterior.log_likelihood(draws=draws, seed=self.seed)
        return psis_loo(log_likelihood.flatten(0, 1).T, ratios)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The number of elements in each site that can be drawn."""
        try:
            draw = self.posterior.sample(1, seed=self.seed)
        except ValueError:
            if self.is_ensemble:  # Its members have different sites.
                return {}
            raise
        return {name: value.numel() for name, value in draw.items() if name != KEY}

    @cached_property
    def kept_draws(self) -> int:
        """How many draws of every site, and of one value a row, can be held at once."""
        size = sum(self.sizes.values()) or 1
        with suppress(Blank):
            size += self.rows.description.rows.count
        return self.count(min(max(KEPT_ELEMENTS // size, 20), _SITE_DRAWS))

    def site_draws(self, site: str) -> np.ndarray:
        """Shaped (draw, element). The draws of different sites belong together."""
        if site not in self.sizes:
            raise Blank(f"the model has no site {site!r}")
        draws = self.posterior.sample(self.kept_draws, seed=self.seed)[site]
        return to_numpy(draws).reshape(len(draws), -1)
