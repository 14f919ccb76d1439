"""A posterior that is a set of draws."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..model.dataset import Dataset
from ..model.parameters import Parameters
from .base import Posterior
from .diagnostics import Diagnostics
from .evaluation import count_draws
from .vectorise import Tensors


class DrawsPosterior(Posterior):
    """`draws` and `stats` hold one chain after another along their first axis."""

    def __init__(
        self,
        model: Callable[..., Any],
        draws: Tensors,
        parameters: Parameters,
        dataset: Dataset | None,
        diagnostics: Diagnostics,
        *,
        chains: int = 1,
        stats: Tensors | None = None,
    ) -> None:
        super().__init__(model, parameters, dataset, diagnostics)
        self.chains = chains
        self._draws = draws
        self._stats = stats or {}

    @property
    def _shapes(self) -> dict[str, torch.Size]:
        return {name: value.shape[1:] for name, value in self._draws.items()}

    @property
    def _default_draws(self) -> int:
        return count_draws(self._draws)

    def _chunks(self, count: int, seed: int) -> Iterator[Tensors]:
        for positions in self._positions(count, seed).split(self._chunk_size):
            yield {name: value[positions] for name, value in self._draws.items()}

    def _sample_stats(self, count: int, seed: int, misfit: Tensor | None) -> Tensors:
        return {name: value[self._positions(count, seed)] for name, value in self._stats.items()}

    def _positions(self, count: int, seed: int) -> Tensor:
        """Draws spread evenly from a random offset, so in order, and each chain has its share."""
        total = self._default_draws
        offset = int(np.random.default_rng(seed).integers(total))
        return (torch.arange(count) * total + offset) // count
