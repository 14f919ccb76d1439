"""A posterior as users hold it: draws and predictions, and all that concerns its fit."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..model.dataset import Dataset
from ..model.parameters import Parameters
from ..model.sites import Message, row_log_prob
from ..runtime import require_count, resolve_seed
from ..storage import PathLike
from .diagnostics import Diagnostics
from .estimate import Estimate, Estimates
from .predicting import Predicting
from .vectorise import Tensors

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


class Posterior(Predicting):
    """An immutable distribution over a model's latent sites, whatever method found it."""

    def __init__(
        self,
        model: Callable[..., Any],
        parameters: Parameters,
        dataset: Dataset | None,
        diagnostics: Diagnostics,
        history: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        super().__init__(model, parameters, dataset)
        self._diagnostics = diagnostics
        self._history = history
        self._estimates = Estimates()

    @property
    def diagnostics(self) -> Diagnostics:
        """How it was fitted, and whether to trust it."""
        return self._diagnostics

    @property
    def history(self) -> "pd.DataFrame | None":
        """For `svi`, by step: `loss`, its terms `fit` and `kl`, `lr`, and any `validation`."""
        import pandas as pd

        if self._history is None:
            return None
        return pd.DataFrame(dict(self._history), copy=True).set_index("step")

    def __repr__(self) -> str:
        facts = [self.diagnostics.method, f"{self._size:,} latent values"]
        if self.diagnostics.engine is not None:
            facts.append(self.diagnostics.engine)
        if self.diagnostics.converged is not None:
            facts.append(self.diagnostics.verdict)
        return f"Posterior({', '.join(facts)})"

    def log_likelihood(self, *, draws: int | None = None, seed: int | None = None) -> Tensor:
        """The log likelihood of each fitted row under each draw, shaped (chain, draw, row)."""
        self._require_every_latent()
        axes = self.dataset.description.scored_axes
        if not axes:
            raise ValueError("no observed site of the model has rows to score")

        def read(sites: dict[str, Message]) -> Tensors:
            return {"rows": row_log_prob(sites, axes)}

        evaluation = self.evaluation(draws=draws, seed=resolve_seed(seed))
        return self.by_chain(evaluation.collect(read, {"rows": 0})["rows"])

    def free_energy(
        self, *, draws: int | None = None, seed: int | None = None, progress: bool | None = None
    ) -> Estimate:
        """For a guide, the negative ELBO on all rows: an upper bound on -log evidence.

        By default a small model gets more draws, up to 10,000, until the error is 0.03 nat.
        For NUTS it is -log evidence itself, by annealing through `draws` temperatures.

        The result is kept, and saved. A later call with the same `draws` returns it, unless that
        call names another seed.
        """
        compute = partial(self._free_energy, progress=progress)
        return self._estimates.get("free_energy", draws, seed, compute)

    def _free_energy(self, draws: int | None, seed: int, *, progress: bool | None) -> Estimate:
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

    def save(self, path: PathLike, *, extra: Any = None) -> None:
        """Write one safetensors file, which `load` opens. A failure leaves `path` as it was.

        The file holds no training rows, unless the draws themselves read them, as `Collapsed`'s do.

        Args:
            path: The file to write.
            extra: Anything that JSON can hold, such as a table's preprocessing, for `load_extra`.
        """
        from .saving import save

        save(self, path, extra)

    def to(self, device: torch.device | str, *, model: Any = None) -> "Posterior":
        """A copy on `device`, with its data.

        A `BNN` or a module moves along. A function that makes its tensors on a fixed device cannot,
        so pass its twin for the new device as `model`.
        """
        from .saving import move

        return move(self, torch.device(device), model)

    def _sample_stats(self, count: int, seed: int, misfit: Tensor | None) -> Tensors:
        """What the method knows about each draw of `_chunks`, given any known `misfit`."""
        return {}

    @property
    def _scoring_work(self) -> int:
        """What one draw costs the free energy, in rows times latent values."""
        return self._size * self.dataset.description.rows.count

    @property
    def _summed_out(self) -> list[str]:
        """The latent sites, one for each row, that there are no draws of."""
        return [name for name in self.dataset.description.latents if name not in self._shapes]

    def _require_every_latent(self) -> None:
        if self._summed_out:
            raise ValueError(f"there are no draws of {self._summed_out[0]!r} to score the rows at")
