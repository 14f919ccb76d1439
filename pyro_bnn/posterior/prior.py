"""The prior, as a posterior that has seen nothing."""

from collections.abc import Iterator

import torch

from ..model.dataset import Dataset
from ..model.parameters import Parameters
from ..model.sites import run
from .base import Posterior
from .diagnostics import Diagnostics
from .vectorise import Tensors


class PriorPosterior(Posterior):
    def __init__(self, parameters: Parameters, dataset: Dataset) -> None:
        super().__init__(dataset.model, parameters, dataset, Diagnostics(method="prior"))

    @property
    def _shapes(self) -> dict[str, torch.Size]:
        return {name: site.typical.shape for name, site in self.dataset.description.latents.items()}

    def _chunks(self, count: int, seed: int) -> Iterator[Tensors]:
        def draw() -> Tensors:
            sites = run(self._model, self.dataset.description.sample)
            return {name: sites[name]["value"] for name in self._shapes}

        return self._fresh_chunks(draw, count, seed)
