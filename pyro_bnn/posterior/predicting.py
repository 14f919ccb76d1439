"""The second part of a posterior: predictions, by whichever method suits it."""

import copy
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from ..model.data import copy_inputs
from ..runtime import require_count, require_positive, resolve_seed
from .drawing import Drawing
from .gaussian.calibration import fit_scale
from .gaussian.prediction import GaussianPrediction, predict, scoring
from .gaussian.predictor import Method, Passes, Predictor, TooManyOutputs
from .gaussian.serving import as_module, with_two_rows
from .gaussian.weights import GaussianWeights
from .input_noise import InputNoise
from .new_rows import NewRows, Rows, choose_site
from .prediction import Prediction, log_predictive
from .sensitivity import Sensitivity, sensitivity
from .single_pass.blocks import CorrelatedLayers

_CACHES = ("_predictor", "_descriptions", "_kept")


class Predicting(Drawing):
    _default_method = "sampling"
    _calibration: Method | None = None

    @property
    def default_method(self) -> str:
        """How `predict` and `log_prob` work unless told otherwise."""
        return self._default_method if self._calibration is None else self._calibration.name

    @property
    def variance_scale(self) -> float:
        """What `calibrate` fitted; before that, 1."""
        return 1.0 if self._calibration is None else self._calibration.scale

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _CACHES}

    def predict(
        self,
        x: Any,
        *,
        method: str | None = None,
        draws: int | None = None,
        site: str | None = None,
        x_variance: Any = None,
        covariance: str | None = None,
        seed: int | None = None,
        progress: bool | None = None,
    ) -> Prediction:
        """The predictive distribution at `x`.

        Args:
            x: Inputs as for the fit. A `DataLoader`'s rows come back in its dataset's order.
            method: `"sampling"` runs the model for each draw of the weights. For Gaussian weights,
                `"single_pass"` carries means and variances through it once, and `"linearised"` is
                exact for the network linearised at their mean. The default is `default_method`.
            draws: How many. By default all of NUTS's, and from a guide 1,000, or down to 100 for
                a large network. The other methods draw only the network's outputs.
            site: An observed or deterministic site; needed if the model observes several.
            x_variance: The variance of independent Gaussian errors in `x`. It broadcasts to the
                one floating-point input, or is a tuple or dict like `x`.
            covariance: What a single pass carries: `"diagonal"`, the default, or `"full"`, which
                adds the covariance between each linear layer's units.
            seed: Without one, only sampling differs between calls.
        """
        chosen = self._method(method, covariance)
        draws = None if draws is None else require_count("draws", draws)
        x = x.clone() if type(x) is Tensor and not x.requires_grad else copy_inputs(x)
        x_variance = None if x_variance is None else copy_inputs(x_variance)
        if chosen.name != "sampling":
            seed = 0 if seed is None else resolve_seed(seed)
            rows = NewRows(self._known_rows, self._model, self._hidden, x, site)
            try:
                return predict(self._predictor, rows, chosen, x_variance, draws, seed, progress)
            except TooManyOutputs:  # Draws of the linearised network stand in.
                pass
        load = partial(self._on_new_rows, draws=draws, seed=resolve_seed(seed), progress=progress)
        new = NewRows(load, self._model, self._hidden, x, site)
        changes: dict[str, Any] = {"noise": InputNoise.of(x_variance, new.loaded.dataset)}
        if method is not None:
            changes["runner"] = None if method == "sampling" else self._predictor.linearised_run
        prediction = Prediction(
            new.loaded.changed(**changes),
            new.site,
            lambda y: new.with_targets(y).changed(**changes),
        )
        prediction.method = chosen.name
        return prediction

    def predict_fitted(self, site: str, *, draws: int | None, seed: int) -> Prediction:
        """The default prediction at the fitted rows. It scores their own targets, whatever `y`."""
        if self.default_method != "sampling":
            with suppress(TooManyOutputs):
                rows = Rows(self.dataset, self._parameters)
                passes = Passes(self._predictor, rows, site, self._method(None, None))
                return GaussianPrediction.of(passes, lambda *_: passes, draws, seed)
        evaluation = self.evaluation(draws=draws, seed=seed)
        return Prediction(evaluation, site, lambda _: evaluation)

    def log_prob(
        self, x: Any, y: Any = None, *, draws: int | None = None, seed: int | None = None
    ) -> Tensor:
        """Each new row's log density under the default prediction, jointly over observed sites."""
        method = self._method(None, None)
        seed = 0 if seed is None and method.name != "sampling" else resolve_seed(seed)
        evaluation = self._on_new_rows(self._model, x, y, draws=draws, seed=seed)
        names = list(evaluation.description.scored_axes)
        if not names:
            raise ValueError("no observed site of the model has rows to score")
        if method.name != "sampling" and names == [*evaluation.description.of_kind("observed")][:1]:
            with suppress(TooManyOutputs):
                rows = Rows(evaluation.dataset, evaluation.parameters)
                runs = scoring(Passes(self._predictor, rows, names[0], method), draws, seed)
                return log_predictive(replace(runs, integrated="rows"), names)
        return log_predictive(evaluation, names)

    def calibrate(
        self,
        x: Any,
        y: Any = None,
        *,
        method: str | None = None,
        covariance: str | None = None,
        progress: bool | None = None,
    ) -> Self:
        """A copy with one scale on the variance of the network's outputs, fitted to these rows.

        Give it rows that the fit never saw. The scale belongs to one `method` and `covariance`,
        which become the copy's defaults: a single pass, or `"linearised"` where layers are
        correlated.
        """
        if method == "sampling":
            raise ValueError("calibrate scales 'single_pass' or 'linearised', not 'sampling'")
        predictor, rows = self._predictor, self._rows(self._model, x, y)
        names = list(rows.dataset.description.scored_axes)
        if len(names) != 1:
            raise ValueError(f"calibrate needs one observed site with rows, not {names}")

        def fitted(name: str) -> Method:
            chosen = self._method(name, covariance)._replace(scale=1.0)
            passes = Passes(predictor, rows, names[0], chosen, progress=progress)
            return chosen._replace(scale=fit_scale(passes))

        calibrated = copy.copy(self)
        try:
            calibrated._calibration = fitted(method or "single_pass")
        except CorrelatedLayers:
            if method or covariance:
                raise
            calibrated._calibration = fitted("linearised")
        return calibrated

    def as_module(
        self, x: Any = None, *, site: str | None = None, covariance: str | None = None
    ) -> torch.nn.Module:
        """The single pass as a `torch.fx.GraphModule`, which runs without this package.

        It takes any number of rows shaped like those of the example `x`, by default the fitted
        ones. It returns a dict: `mean`, `variance`, `epistemic` and `aleatoric`; or for classes
        `probs`, `logit_mean` and `logit_variance`.
        """
        method, predictor = self._method("single_pass", covariance), self._predictor
        if self._calibration not in (None, method):
            raise ValueError(
                "the calibration is for another method or covariance, so the module would lose "
                "it; calibrate with method='single_pass' and the covariance to serve"
            )
        if x is None and self._dataset is None:
            raise ValueError("as_module needs an example x, since the posterior has no data")
        if x is None:
            example = replace(self.dataset, data=self.dataset.data.without_targets())
            rows = Rows(example, self._parameters)
            return as_module(predictor, rows, choose_site(example, site), method)
        new = NewRows(self._rows, self._model, self._hidden, with_two_rows(x), site)
        return as_module(predictor, new.loaded, new.site, method)

    def sensitivity(
        self,
        x: Any,
        *,
        site: str | None = None,
        input: str | int | None = None,
        tolerance: float = 0.1,
        draws: int = 32,
        seed: int | None = None,
        progress: bool | None = None,
    ) -> Sensitivity:
        """How much noise each feature of `x` can bear before the prediction changes.

        Args:
            x: Inputs as for the fit.
            site: As for `predict`.
            input: The keyword or position of the input, if several hold floats.
            tolerance: The expected log likelihood that a row may lose, in nats.
            draws: How many draws of the weights the result is averaged over.
        """
        require_positive("tolerance", tolerance)
        load = partial(self._on_new_rows, draws=draws, seed=resolve_seed(seed), progress=progress)
        new = NewRows(load, self._model, self._hidden, x, site)
        return sensitivity(new.loaded, new.site, input, tolerance)

    def _gaussian(self) -> GaussianWeights | None:
        """The weights, where they are Gaussian."""
        guide = self.guide
        with self._parameters.running(0):
            return GaussianWeights.of_guide(guide, list(self._row_latents))

    @cached_property
    def _predictor(self) -> Predictor:
        with torch.inference_mode(False):  # Jacobians may be taken later.
            weights = self._gaussian()
        if weights is None:
            raise ValueError(
                "this needs Gaussian weights, as from a mean-field guide, laplace or from_moments; "
                "any other posterior predicts by method='sampling'"
            )
        return Predictor(weights)

    def _method(self, name: str | None, covariance: str | None) -> Method:
        name, fitted = self.default_method if name is None else name, self._calibration
        if name not in ("sampling", "single_pass", "linearised"):
            raise ValueError(
                f"method must be 'sampling', 'single_pass' or 'linearised', not {name!r}"
            )
        if covariance not in (None, "diagonal", "full"):
            raise ValueError(f"covariance must be 'diagonal' or 'full', not {covariance!r}")
        if covariance is not None and name != "single_pass":
            raise ValueError(f"covariance= is an option of method='single_pass', not of {name!r}")
        if fitted is not None and fitted.name == name and covariance in (None, fitted.covariance):
            return fitted
        return Method(name, covariance or "diagonal")
