"""What every posterior can do, given only a way to draw its latent sites."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..model.data import bind, column_names, copy_inputs
from ..model.dataset import Dataset, Hidden, load_dataset
from ..model.description import BLOCK_ELEMENTS
from ..model.faults import require_reads_targets
from ..model.parameters import Parameters
from ..model.sites import Message, by_row, element_log_prob, is_deterministic, run
from ..runtime import derive_seed, require_count, require_positive, resolve_seed
from .diagnostics import Diagnostics
from .estimate import Estimate
from .evaluation import Evaluation, Runner, concatenate
from .gaussian.calibration import fit_scale
from .gaussian.prediction import GaussianPrediction, predict, scoring
from .gaussian.predictor import Method, Passes, Predictor, TooManyOutputs
from .gaussian.serving import as_module, with_two_rows
from .gaussian.trace import signature
from .gaussian.weights import GaussianWeights
from .input_noise import InputNoise
from .new_rows import NewRows, Rows, choose_site
from .outputs import mean_of
from .prediction import Prediction, log_predictive
from .sensitivity import Sensitivity, sensitivity
from .single_pass.blocks import CorrelatedLayers
from .vectorise import Tensors, map_draws

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


class Posterior(ABC):
    """An immutable distribution over a model's latent sites, whatever method found it."""

    chains = 1
    """How many chains the draws come in; those of a guide are independent."""
    _default_method = "sampling"
    _calibration: Method | None = None

    def __init__(
        self,
        model: Callable[..., Any],
        parameters: Parameters,
        dataset: Dataset | None,
        diagnostics: Diagnostics,
        history: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self._model = model
        self._parameters = parameters
        self._dataset = dataset
        self._diagnostics = diagnostics
        self._history = history

    @abstractmethod
    def _chunks(self, count: int, seed: int) -> Iterator[Tensors]:
        """`count` draws of the latent sites, a few at a time, and the same for the same seed."""

    @property
    @abstractmethod
    def _shapes(self) -> dict[str, torch.Size]:
        """The shape of each site that `_chunks` draws."""

    @property
    def diagnostics(self) -> Diagnostics:
        return self._diagnostics

    @property
    def history(self) -> "pd.DataFrame | None":
        """For `svi`, by step: `loss`, its terms `fit` and `kl`, `lr`, and any `validation`."""
        import pandas as pd

        if self._history is None:
            return None
        return pd.DataFrame(dict(self._history), copy=True).set_index("step")

    @property
    def guide(self) -> Any:
        """A copy of the fitted guide for stock Pyro, or None for a posterior without one."""
        return None

    @property
    def params(self) -> dict[str, Tensor]:
        """The value of each `pyro.param`, the model's and the guide's."""
        return self._parameters.constrained()

    @property
    def parameters(self) -> Parameters:
        return self._parameters

    @property
    def dataset(self) -> Dataset:
        """The rows that were fitted, and what the model is on them."""
        if self._dataset is None:
            raise ValueError("this needs the rows that were fitted: pass data=(x, y)")
        return self._dataset

    @property
    def default_method(self) -> str:
        """How `predict` and `log_prob` work unless told otherwise."""
        return self._default_method if self._calibration is None else self._calibration.name

    @property
    def variance_scale(self) -> float:
        """What `calibrate` fitted; before that, 1."""
        return 1.0 if self._calibration is None else self._calibration.scale

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_predictor"}

    def __repr__(self) -> str:
        facts = [self.diagnostics.method, f"{self._size:,} latent values"]
        if self.diagnostics.engine is not None:
            facts.append(self.diagnostics.engine)
        if self.diagnostics.converged is not None:
            facts.append(self.diagnostics.verdict)
        return f"Posterior({', '.join(facts)})"

    def sample(self, n: int, *, seed: int | None = None) -> dict[str, Tensor]:
        """`n` draws of each latent site, and of deterministic sites without rows; draws first."""
        n, seed = require_count("n", n), resolve_seed(seed)
        draws = concatenate(self._chunks(n, seed))
        if self._dataset is None:
            return draws
        description = self._dataset.description
        derived = description.of_kind("deterministic").keys() - description.rows.site_axes.keys()
        if not derived:
            return draws
        names = sorted(derived)
        evaluation = self.evaluation(draws=n, seed=seed)
        blocks = evaluation.blocks(lambda sites: {name: sites[name]["value"] for name in names})
        return draws | concatenate(next(blocks))

    def functions(
        self, n: int, *, site: str | None = None, seed: int | None = None
    ) -> list[Callable[[Any], Tensor]]:
        """`n` fixed draws, each a differentiable function from `x` to the likelihood's mean."""
        n, seed = require_count("n", n), resolve_seed(seed)
        draws = concatenate(self._chunks(n, seed))
        if self._dataset is not None:
            site = choose_site(self._dataset, site)
            for name in self._dataset.description.row_latents:
                draws.pop(name, None)

        def function(index: int, x: Any) -> Tensor:
            values = {name: value[index] for name, value in draws.items()}
            data = bind(self._model, self._checked(x), None, hidden=self._hidden.targets)
            runner = self._runner
            one = (
                runner(self._model, self._parameters, data) if runner else partial(run, self._model)
            )
            with self._parameters.running(derive_seed(seed, 2, index)):
                sites = one(data, values)
            name = site or [n for n in sites if not is_deterministic(sites[n])][-1]
            lacking = [n for n, m in sites.items() if not (m["is_observed"] or n in values)][:-1]
            if lacking and self._dataset is None:
                raise ValueError(f"there are no draws of the site {lacking[0]!r}; pass data=(x, y)")
            msg = sites[name]
            return msg["value"] if is_deterministic(msg) else mean_of(msg)

        return [partial(function, index) for index in range(n)]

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
    ) -> "Posterior":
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

    def log_likelihood(self, *, draws: int | None = None, seed: int | None = None) -> Tensor:
        """The log likelihood of each fitted row under each draw, shaped (chain, draw, row)."""
        self._require_every_latent()
        axes = self.dataset.description.scored_axes
        if not axes:
            raise ValueError("no observed site of the model has rows to score")

        def read(sites: dict[str, Message]) -> Tensors:
            rows = [by_row(element_log_prob(sites[name]), axis) for name, axis in axes.items()]
            return {"rows": torch.stack(rows).sum(0)}

        evaluation = self.evaluation(draws=draws, seed=resolve_seed(seed))
        return self.by_chain(evaluation.collect(read, {"rows": 0})["rows"])

    def free_energy(
        self, *, draws: int | None = None, seed: int | None = None, progress: bool | None = None
    ) -> Estimate:
        """For a guide, the negative ELBO on all rows: an upper bound on -log evidence.

        By default a small model gets more draws, up to 10,000, until the error is 0.03 nat.
        """
        seed = resolve_seed(seed)

        def estimate(count: int) -> Estimate:
            terms = self.free_energy_terms(draws=count, seed=seed, progress=progress)
            estimates = [Estimate.of_mean(each, is_bound=True) for each in terms]
            return min(estimates, key=lambda each: np.nan_to_num(each.stderr, nan=np.inf))

        count = self._count(draws)
        first = estimate(count)
        affordable = min(10_000, 10**9 // self._scoring_work)
        wanted = min(count * (first.stderr / 0.03) ** 2, affordable)
        return estimate(int(wanted)) if draws is None and wanted > 2 * count else first

    def free_energy_terms(
        self, *, draws: int | None = None, seed: int, progress: bool | None = False
    ) -> tuple[Tensor, Tensor]:
        """`log q - log p` at each draw, and the same with the KL in closed form."""
        raise ValueError("draws alone have no density, so they give no free energy")

    def to_arviz(self, *, draws: int | None = None, seed: int | None = None) -> "xr.DataTree":
        """The draws, data, log likelihood, both predictives, and sampler statistics."""
        from .export import to_arviz

        if draws is None:  # The tree holds every draw, so a large network gets fewer.
            draws = min(self._default_draws, max(2**26 // self._size, 20) * self.chains)
        return to_arviz(self, require_count("draws", draws), resolve_seed(seed))

    def evaluation(self, *, draws: int | None, seed: int) -> Evaluation:
        """The model on the fitted rows, under this posterior."""
        count = self._count(draws)
        chunks, rows = partial(self._chunks, count, seed), (self.dataset, self._parameters)
        return Evaluation(*rows, chunks, count, seed, new_rows=False, runner=self._runner)

    def by_chain(self, draws: Tensor) -> Tensor:
        """Split the first axis into chains and draws."""
        chains = self.chains if len(draws) % self.chains == 0 else 1
        return draws.reshape(chains, -1, *draws.shape[1:])

    def _sample_stats(self, count: int, seed: int) -> Tensors:
        """What the method knows about each draw of `_chunks`."""
        return {}

    @property
    def _size(self) -> int:
        return sum(shape.numel() for shape in self._shapes.values())

    @property
    def _scoring_work(self) -> int:
        """What one draw costs the free energy, in rows times latent values."""
        return self._size * self.dataset.description.rows.count

    @property
    def _default_draws(self) -> int:
        return min(1000, max(100, 10**8 // self._size))

    @cached_property
    def _hidden(self) -> Hidden:
        if self._dataset is None:
            return Hidden()
        return Hidden(self._dataset.data.targets, self._dataset.data.arity)

    @property
    def _summed_out(self) -> list[str]:
        """The latent sites, one for each row, that there are no draws of."""
        return [name for name in self.dataset.description.latents if name not in self._shapes]

    def _require_every_latent(self) -> None:
        if self._summed_out:
            raise ValueError(f"there are no draws of {self._summed_out[0]!r} to score the rows at")

    def _checked(self, x: Any) -> Any:
        given, fitted = column_names(x), self._dataset.data.columns if self._dataset else ()
        if given and fitted and given != fitted:
            raise ValueError(f"x has the columns {given}, but the fit had {fitted}, in that order")
        return x

    def _count(self, draws: int | None) -> int:
        return self._default_draws if draws is None else require_count("draws", draws)

    @property
    def _draws_read_rows(self) -> bool:
        """Whether one draw may take a pass over all rows at once."""
        return self.dataset.description.obstacle is not None

    @property
    def _chunk_size(self) -> int:
        cost = self._size
        if self._dataset is not None and self._draws_read_rows:
            description = self._dataset.description
            cost += description.rows.count * description.row_cost
        return min(250, max(1, BLOCK_ELEMENTS // cost))

    def _fresh_chunks(
        self, draw: Callable[[], Tensors], count: int, seed: int
    ) -> Iterator[Tensors]:
        """Run the Pyro code `draw` `count` times."""
        for start in range(0, count, self._chunk_size):
            with self._parameters.running(derive_seed(seed, 0, start)):
                chunk = map_draws(lambda _: draw(), {}, min(self._chunk_size, count - start))
            yield chunk

    def _gaussian(self) -> GaussianWeights | None:
        """The weights, where they are Gaussian."""
        without = [] if self._dataset is None else self._dataset.description.row_latents
        guide = self.guide
        with self._parameters.running(0):
            return GaussianWeights.of_guide(guide, without)

    @property
    def _runner(self) -> Runner | None:
        """What draws go through by default, if not the model itself."""
        return None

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

    def _on_new_rows(
        self,
        model: Callable[..., Any],
        x: Any,
        y: Any,
        *,
        draws: int | None,
        seed: int,
        hidden: Hidden | None = None,
        progress: bool | None = False,
    ) -> Evaluation:
        count, rows = self._count(draws), self._rows(model, x, y, seed=seed, hidden=hidden)
        chunks = partial(self._chunks, count, seed)
        return Evaluation(*rows, chunks, count, seed, True, progress, runner=self._runner)

    def _rows(
        self,
        model: Callable[..., Any],
        x: Any,
        y: Any,
        *,
        seed: int = 0,
        hidden: Hidden | None = None,
    ) -> Rows:
        outputs, own = None, {}
        if self._dataset is not None:
            fitted = self._dataset.description
            outputs = {name: fitted.rows.site_axes.get(name) for name in fitted.of_kind("observed")}
            own = {name: fitted.rows.site_axes[name] for name in fitted.row_latents}
        dataset, parameters = load_dataset(
            model,
            self._checked(x),
            y,
            self._parameters,
            seed,
            hidden=hidden,
            outputs=outputs,
            given=self._shapes.keys(),
        )
        if self._dataset is not None:
            dataset = dataset.with_row_latents(own)
        self._check_rows(dataset)
        if y is not None:
            require_reads_targets(dataset, parameters)
        return Rows(dataset, parameters)

    def _known_rows(
        self, model: Callable[..., Any], x: Any, y: Any, *, hidden: Hidden | None = None
    ) -> Rows:
        """As `_rows`, but the model is described only once for data of one shape."""
        if isinstance(x, DataLoader):
            return self._rows(model, x, y, hidden=hidden)
        data = bind(model, self._checked(x), y, hidden=hidden.targets if hidden else ())
        key, descriptions = (id(model), signature(data)), self._predictor.descriptions
        if (known := descriptions.get(key)) is None:
            dataset, parameters = self._rows(model, x, y, hidden=hidden)
            known = descriptions[key] = dataset.description, parameters
        data = data.with_tensors([tensor.detach() for tensor in data.tensors.values()])
        return Rows(Dataset(known[0], data, None, hidden), known[1])

    def _check_rows(self, dataset: Dataset) -> None:  # noqa: B027
        """Refuse a model that the posterior turns out not to fit."""
