"""The rows of each training step, and the factor that scales their likelihood up to all rows."""

from collections.abc import Iterator, Sized
from itertools import count

import numpy as np
import torch

from ..model.data import Data
from ..model.dataset import Dataset
from ..runtime import derive_seed, require_count


class Batches:
    """Every row at every step."""

    scale = 1.0

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def next(self) -> Data:
        return self.dataset.data


class Shuffled(Batches):
    """Equal batches from one shuffled epoch after another; a batch may span two."""

    def __init__(self, dataset: Dataset, size: int, seed: int) -> None:
        super().__init__(dataset)
        self.size = size
        self.scale = dataset.description.rows.count / size
        self._generator = np.random.default_rng(seed)
        self._pending = np.empty(0, np.int64)

    def rows(self, steps: int) -> np.ndarray:
        """The positions of the rows of the next `steps` batches."""
        total, wanted = self.dataset.description.rows.count, steps * self.size
        epochs = -((len(self._pending) - wanted) // total)
        if epochs > 0:
            fresh = self._generator.permuted(np.tile(np.arange(total), (epochs, 1)), axis=1)
            self._pending = np.concatenate([self._pending, fresh.reshape(-1)])
        taken, self._pending = self._pending[:wanted], self._pending[wanted:]
        return taken.reshape(steps, self.size)

    def take(self, rows: np.ndarray) -> Data:
        return self.dataset.data.take(self.dataset.description.rows.input_axes, torch.tensor(rows))

    def next(self) -> Data:
        return self.take(self.rows(1)[0])


class Loaded(Batches):
    """A loader's batches.

    All take one scale, so that an epoch counts each row equally even if its last batch is short.
    """

    def __init__(self, dataset: Dataset, seed: int) -> None:
        super().__init__(dataset)
        loader, rows = dataset.loader, dataset.description.rows.count
        assert loader is not None
        try:
            batches = len(loader)
        except TypeError:  # An iterable dataset need not know its length.
            batches = sum(1 for _ in dataset.batches(loader, 0))
        if not batches:
            raise ValueError("the DataLoader gives no batch, because it drops its only one")
        if loader.batch_size is None or not isinstance(loader.sampler, Sized):
            self.scale = float(batches)
        else:
            seen = batches * loader.batch_size if loader.drop_last else len(loader.sampler)
            self.scale = rows * batches / seen
        self._stream: Iterator[Data] = (
            batch for epoch in count() for batch in self._epoch(derive_seed(seed, epoch))
        )

    def _epoch(self, seed: int) -> Iterator[Data]:
        assert self.dataset.loader is not None
        empty = True
        for batch in self.dataset.batches(self.dataset.loader, seed):
            empty = False
            yield batch
        if empty:
            raise ValueError("the DataLoader can be read only once, but a fit needs many epochs")

    def next(self) -> Data:
        return next(self._stream)


def make_batches(dataset: Dataset, batch_size: int | None, seed: int) -> Batches:
    description = dataset.description
    if dataset.loader is not None:
        if batch_size is not None:
            raise TypeError("a DataLoader has its own batch size, so batch_size must be left out")
        return Loaded(dataset, seed)
    if batch_size is None:
        return Batches(dataset)
    rows = description.rows
    if require_count("batch_size", batch_size) >= rows.count and rows.site_axes:
        return Batches(dataset)
    if description.obstacle is not None:
        raise ValueError(f"this model cannot be fitted in minibatches: {description.obstacle}")
    return Shuffled(dataset, batch_size, seed)
