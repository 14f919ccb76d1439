"""How each kind of `Batches` reaches the compiled loop."""

from typing import NamedTuple

import numpy as np
import torch
from jax import Array
from torch import Tensor

from ..compile.backend import share
from ..model.data import Data
from .batches import Loaded, Shuffled
from .padding import bucket, can_pad, pad
from .training import Training

_MAX_STEPS_A_CALL = 1024


class Example(NamedTuple):
    """A batch to record the loss on."""

    batch: Data
    weights: Tensor | None
    inputs: list[Tensor]
    """Those of its tensors that are the program's inputs; the rest are constants."""
    others: list[Tensor]
    """Other values for them."""


class Feed:
    """Every row at every step. The rows are constants, so the model's Python code may read them.

    A warm start weights its rows, so that their number is no part of the program.
    """

    capacity = _MAX_STEPS_A_CALL
    """The most steps whose rates and rows are sent to the device at once."""
    steps_a_call = _MAX_STEPS_A_CALL
    axes: tuple[int, ...] = ()
    """Where the loop picks rows from the first few `arrays`."""

    def __init__(self, training: Training) -> None:
        self.training, self.description = training, training.batches.dataset.description
        self.like = training.parameters.learned[0]

    def kind(self) -> str:
        """Batches of one kind share a program. This is that of the next."""
        return ""

    def example(self) -> Example:
        data = self.training.batches.dataset.data
        if not self._can_pad():
            return Example(data, None, [], [])
        data, real = pad(self.description, data, bucket(self.description.rows.count))
        return Example(data, real.to(self.like), [], [])

    def arrays(self) -> list[Array]:
        """What the next call of the loop reads."""
        return []

    def positions(self, steps: int) -> np.ndarray:
        """The rows to pick at each of the next `steps`, filled up to `capacity`."""
        return np.zeros((self.capacity, 0), np.int32)

    def move_on(self) -> None:
        """A call has read `arrays`."""

    def _can_pad(self) -> bool:
        training = self.training
        return training.warm and can_pad(training.guide, self.description, training.parameters)

    def _shared(self, tensors: list[Tensor]) -> list[Array]:
        return [share(tensor.to(self.like.device)) for tensor in tensors]


class _Picking(Feed):
    """All rows stay on the device, and the loop picks each batch from them."""

    def __init__(self, training: Training, batches: Shuffled) -> None:
        super().__init__(training)
        self.batches, rows = batches, self.description.rows
        self.axes = tuple(rows.input_axes.values())
        self.capacity = min(_MAX_STEPS_A_CALL, 2**17 // batches.size + 1)
        data, self.weights = batches.dataset.data, []
        if training.warm:  # No batch holds the padding, so it is right for any guide.
            data = pad(self.description, data, bucket(rows.count))[0]
            self.weights = [self.like.new_full((batches.size,), batches.scale)]
        self._arrays = self._shared(self._inputs(data))

    def example(self) -> Example:
        shape = 2, self.batches.size
        rows = np.random.default_rng(0).integers(self.description.rows.count, size=shape)
        batch, other = map(self.batches.take, torch.from_numpy(rows))
        weights = self.weights[0] if self.weights else None
        return Example(batch, weights, self._inputs(batch), self._inputs(other))

    def arrays(self) -> list[Array]:
        return self._arrays

    def positions(self, steps: int) -> np.ndarray:
        positions = np.zeros((self.capacity, self.batches.size), np.int32)
        positions[:steps] = self.batches.rows(steps)
        return positions

    def _inputs(self, data: Data) -> list[Tensor]:
        return [data.tensors[name] for name in self.description.rows.input_axes] + self.weights


class _Loading(Feed):
    """A call for each of a loader's batches. A warm start pads the short one that ends an epoch."""

    steps_a_call = 1

    def __init__(self, training: Training, batches: Loaded) -> None:
        super().__init__(training)
        self.batches, self.length = batches, 0
        if batches.loader.batch_size is not None and self._can_pad():
            self.length = min(batches.loader.batch_size, bucket(self.description.rows.count))
        self._weights: dict[int, Tensor] = {}
        self._next: tuple[Data, Tensor | None] | None = None

    def kind(self) -> str:
        """They may differ in shape, and in what they hold beside tensors."""
        batch = self._peek()[0]
        specs = [f"{tuple(t.shape)} {t.dtype}" for t in batch.tensors.values()]
        return repr(batch.with_tensors(specs).arguments)  # type: ignore[arg-type]

    def example(self) -> Example:
        batch, weights = self._peek()
        rows = torch.arange(self.description.count_rows(batch)).roll(1)
        other = batch.take(self.description.rows.input_axes, rows)
        return Example(batch, weights, _tensors(batch, weights), _tensors(other, weights))

    def arrays(self) -> list[Array]:
        return self._shared(_tensors(*self._peek()))

    def move_on(self) -> None:
        self.batches.next()
        self._next = None

    def _peek(self) -> tuple[Data, Tensor | None]:
        if self._next is None:
            batch = self.batches.peek()
            self._next = self._weighted(batch) if self.length else (batch, None)
        return self._next

    def _weighted(self, batch: Data) -> tuple[Data, Tensor]:
        rows = self.description.count_rows(batch)
        if rows not in self._weights:
            real = torch.arange(max(rows, self.length)) < rows
            self._weights[rows] = real.to(self.like) * self.batches.scale
        if rows < self.length:
            batch = pad(self.description, batch, self.length)[0]
        return batch, self._weights[rows]


def _tensors(batch: Data, weights: Tensor | None) -> list[Tensor]:
    return [*batch.tensors.values(), *([] if weights is None else [weights])]


def make_feed(training: Training) -> Feed:
    """Call it, and its methods, inside `on_device`."""
    batches = training.batches
    if isinstance(batches, Shuffled):
        return _Picking(training, batches)
    return _Loading(training, batches) if isinstance(batches, Loaded) else Feed(training)
