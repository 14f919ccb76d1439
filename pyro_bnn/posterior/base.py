"""What every posterior can do, given only a way to draw its latent sites."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyro
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..model.data import bind, column_names, copy_inputs
from ..model.dataset import Dataset, Hidden, load_dataset
from ..model.description import BLOCK_ELEMENTS
from ..model.faults import require_reads_targets
from ..model.parameters import Parameters
from ..model.sites import Message, by_row, element_log_prob, is_deterministic, run
from ..runtime import derive_seed, require_count, resolve_seed
from .diagnostics import Diagnostics
from .estimate import Estimate
from .evaluation import Evaluation, concatenate
from .outputs import mean_of
from .prediction import Prediction, log_predictive
from .vectorise import Tensors, map_draws

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


class Posterior(ABC):
    """An immutable distribution over a model's latent sites, whatever method found it."""

    chains = 1
    """How many chains the draws come in; those of a guide are independent."""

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
            site = self._choose_site(self._dataset, site)
            for name in self._dataset.description.row_latents:
                draws.pop(name, None)

        def function(index: int, x: Any) -> Tensor:
            values = {name: value[index] for name, value in draws.items()}
            data = bind(self._model, self._checked(x), None, hidden=self._hidden.targets)
            with self._parameters.running(derive_seed(seed, 2, index)):
                sites = run(self._model, data, values)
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
        seed: int | None = None,
        progress: bool | None = None,
    ) -> Prediction:
        """The predictive distribution at `x`.

        Args:
            x: Inputs as for the fit. A `DataLoader`'s rows come back in its dataset's order.
            method: `"sampling"`, the default.
            draws: How many. By default all of NUTS's, and from a guide 1,000, or down to 100 for
                a large network.
            site: An observed or deterministic site; needed if the model observes several.
        """
        if method not in (None, "sampling"):
            raise ValueError(f"method must be 'sampling', not {method!r}")
        x, seed = copy_inputs(x), resolve_seed(seed)
        evaluate = partial(self._on_new_rows, draws=draws, seed=seed, progress=progress)
        try:
            evaluation = evaluate(self._model, x, None, hidden=self._hidden)
        except (AttributeError, TypeError) as error:
            error.add_note("In a prediction, the model is called with None for its targets.")
            raise
        name = self._choose_site(evaluation.dataset, site)
        description = evaluation.dataset.description
        fixed = description.sites[name].kind == "observed" and description.sites[name].has_value
        if fixed and x is not None and description.rows.entangled is not None:
            raise ValueError(
                f"the model fixes the value of {name!r}; pass it as y to the fit instead"
            )

        def with_targets(y: Any) -> Evaluation:
            if isinstance(x, DataLoader):
                if y is not x:
                    raise TypeError("for a DataLoader's rows, pass the same loader in place of y")
                return evaluate(self._model, x, None)
            if len(self._hidden.targets) > 1 and not isinstance(y, Mapping):
                value = torch.as_tensor(y).to(evaluation.dataset.description.sites[name].typical)
                model = pyro.condition(self._model, {name: value})
                return evaluate(model, x, None, hidden=self._hidden)
            return evaluate(self._model, x, y, hidden=self._hidden)

        return Prediction(evaluation, name, with_targets)

    def log_prob(
        self, x: Any, y: Any = None, *, draws: int | None = None, seed: int | None = None
    ) -> Tensor:
        """Each new row's log predictive density, jointly over all observed sites that have rows."""
        evaluation = self._on_new_rows(self._model, x, y, draws=draws, seed=resolve_seed(seed))
        names = list(evaluation.dataset.description.scored_axes)
        if not names:
            raise ValueError("no observed site of the model has rows to score")
        return log_predictive(evaluation, names)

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
        affordable = min(10_000, 10**9 // (self._size * self.dataset.description.rows.count))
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
        chunks = partial(self._chunks, count, seed)
        return Evaluation(self.dataset, self._parameters, chunks, count, seed, new_rows=False)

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
    def _default_draws(self) -> int:
        return min(1000, max(100, 10**8 // self._size))

    @property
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
        count, outputs, own = self._count(draws), None, {}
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
        if y is not None:
            require_reads_targets(dataset, parameters)
        chunks = partial(self._chunks, count, seed)
        return Evaluation(dataset, parameters, chunks, count, seed, True, progress)

    @staticmethod
    def _choose_site(dataset: Dataset, site: str | None) -> str:
        description = dataset.description
        if site is not None:
            description.require_sites([site])
            return site
        observed = list(description.of_kind("observed"))
        names = [name for name in observed if name in description.rows.site_axes] or observed
        if len(names) != 1:
            options = list(description.of_kind("observed", "deterministic"))
            raise ValueError(f"choose the site to predict with site=; the model has {options}")
        return names[0]
