"""The rows of each training step, and the factor that scales their likelihood up to all rows."""

import warnings
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..model.data import Data
from ..model.dataset import Dataset
from ..model.fingerprint import fingerprint_of
from ..runtime import derive_seed, require_count

# Seeding a generator costs as much as shuffling thousands of rows, so short epochs share one.
_ROWS_A_SHUFFLE = 2**15


class Batches:
    """Every row at every step."""

    scale = 1.0

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.step = 0
        """How many batches have been given."""

    def next(self) -> Data:
        return self.dataset.data

    def coming(self, steps: int) -> Iterator[Data]:
        return (self.next() for _ in range(steps))

    def state(self) -> Any:
        """What `restore` needs beside the step."""

    def restore(self, step: int, state: Any) -> None:
        self.step = step


class Shuffled(Batches):
    """Equal batches from one shuffled epoch after another; a batch may span two.

    The rows of a step follow from the seed and the step alone.
    """

    def __init__(self, dataset: Dataset, size: int, seed: int) -> None:
        super().__init__(dataset)
        self.size, self._seed, self._total = size, seed, dataset.description.rows.count
        self.scale = self._total / size
        self._epochs = max(1, _ROWS_A_SHUFFLE // self._total)
        self._latest = -1, np.empty(0, np.int64)

    def rows(self, steps: int) -> np.ndarray:
        """The positions of the rows of the next `steps` batches."""
        rows, filled = np.empty(steps * self.size, np.int64), 0
        while filled < len(rows):
            index, offset = divmod(self.step * self.size + filled, self._epochs * self._total)
            part = self._shuffle(index)[offset : offset + len(rows) - filled]
            rows[filled : filled + len(part)] = part
            filled += len(part)
        self.step += steps
        return rows.reshape(steps, self.size)

    def take(self, rows: Tensor) -> Data:
        return self.dataset.data.take(self.dataset.description.rows.input_axes, rows)

    def next(self) -> Data:
        return self.take(torch.from_numpy(self.rows(1)[0]))

    def coming(self, steps: int) -> Iterator[Data]:
        first = next(iter(self.dataset.description.rows.input_axes))
        device = self.dataset.data.tensors[first].device
        return map(self.take, torch.from_numpy(self.rows(steps)).to(device))

    def _shuffle(self, index: int) -> np.ndarray:
        if self._latest[0] != index:
            epochs = np.tile(np.arange(self._total), (self._epochs, 1))
            np.random.default_rng([self._seed, index]).permuted(epochs, axis=1, out=epochs)
            self._latest = index, epochs.reshape(-1)
        return self._latest[1]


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
        self.loader, self._seed = loader, seed
        samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
        generators = [getattr(owner, "generator", None) for owner in (loader, *samplers)]
        self._generators = [each for each in generators if isinstance(each, torch.Generator)]
        self._stream: Iterator[Data] = iter(())
        self._epoch: dict[str, Any] = {"number": -1}
        self._read, self._last = 0, dataset.data

    def peek(self) -> Data:
        """The batch that `next` will give."""
        self._read_up_to(self.step + 1)
        return self._last

    def next(self) -> Data:
        batch = self.peek()
        self.step += 1
        return batch

    def state(self) -> Any:
        return self._epoch, self._read, fingerprint_of(self._last, self.dataset)

    def restore(self, step: int, state: Any) -> None:
        """A loader cannot seek, so the epoch under way is read again."""
        epoch, read, last = state
        if read:
            for generator, saved in zip(self._generators, epoch["generators"], strict=True):
                generator.set_state(saved)
            self._read = epoch["start"]
            self._begin(epoch["number"])
            self._read_up_to(read)
            if fingerprint_of(self._last, self.dataset) != last:
                message = (
                    "the DataLoader's batches do not follow svi's seed (persistent workers and "
                    "NumPy's generator do not), so the fit goes on with other batches than an "
                    "unbroken one"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        self.step = step

    def _begin(self, number: int) -> None:
        states = [generator.get_state() for generator in self._generators]
        self._epoch = {"number": number, "start": self._read, "generators": states}
        self._stream = self.dataset.batches(self.loader, derive_seed(self._seed, number))

    def _read_up_to(self, count: int) -> None:
        while self._read < count:
            if (batch := next(self._stream, None)) is not None:
                self._read, self._last = self._read + 1, batch
            elif self._epoch.get("start") == self._read:
                raise ValueError(
                    "the DataLoader can be read only once, but a fit needs many epochs"
                )
            else:
                self._begin(self._epoch["number"] + 1)


def make_batches(dataset: Dataset, batch_size: int | None, seed: int) -> Batches:
    description = dataset.description
    if dataset.loader is not None:
        if batch_size is not None:
            raise TypeError("a DataLoader has its own batch size, so batch_size must be left out")
        return Loaded(dataset, seed)
    if batch_size is None:
        return Batches(dataset)
    rows, size = description.rows, require_count("batch_size", batch_size)
    if size >= rows.count and rows.site_axes:
        return Batches(dataset)
    if description.obstacle is not None:
        raise ValueError(f"this model cannot be fitted in minibatches: {description.obstacle}")
    return Shuffled(dataset, size, seed)
