"""The prior, as a posterior that has seen nothing."""

from collections.abc import Iterator

import torch

from ..model.dataset import Dataset
from ..model.parameters import Parameters
from ..model.sites import run
from .base import Posterior
from .diagnostics import Diagnostics
from .network import NetworkModel
from .vectorise import Tensors


class PriorPosterior(Posterior):
    def __init__(
        self, parameters: Parameters, dataset: Dataset, *, stands_in: bool = False
    ) -> None:
        """With `stands_in`, the rows serve only to run the model."""
        own = None if stands_in else dataset
        super().__init__(dataset.model, parameters, own, Diagnostics(method="prior"))
        self._description = dataset.description

    @property
    def _shapes(self) -> dict[str, torch.Size]:
        return {name: site.typical.shape for name, site in self._description.latents.items()}

    def _chunks(self, count: int, seed: int) -> Iterator[Tensors]:
        model = NetworkModel.of(self._description, 0) or self._model

        def draw() -> Tensors:
            sites = run(model, self._description.sample)
            return {name: sites[name]["value"] for name in self._shapes}

        return self._kept_chunks(draw, count, seed)
