"""All of a model's rows, from memory or from a `DataLoader`."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from ..runtime import derive_seed, seeded
from .data import Data, bind
from .describing import describe
from .description import Description
from .parameters import Parameters
from .rows import Rows


class Hidden(NamedTuple):
    """For prediction: what of a fit's arguments is kept from the model."""

    targets: tuple[str, ...] = ()
    arity: int = 1
    """How many inputs there are, which tells whether a loader's batch ends in a target."""


@dataclass(frozen=True)
class Dataset:
    """A described model with all of its rows."""

    description: Description
    data: Data
    """Every row, or a loader's first batch."""
    loader: DataLoader | None = None
    hidden: Hidden | None = None

    @property
    def model(self) -> Callable[..., Any]:
        return self.description.model

    def blocks(self, row_cost: int = 0, *, whole: bool = False) -> Iterator[Data]:
        """Each row once, always in the same order. `whole` keeps rows in memory together."""
        if self.loader is None:
            yield from [self.data] if whole else self.description.blocks(self.data, row_cost)
            return
        for batch in self.batches(_in_order(self.loader), 0):
            yield from self.description.blocks(batch, row_cost)

    def batches(self, loader: DataLoader, seed: int) -> Iterator[Data]:
        for batch in _epoch(loader, seed):
            yield _bind_batch(self.model, batch, self.hidden)

    def with_row_latents(self, axes: Mapping[str, int]) -> "Dataset":
        """Take the latent sites that have rows from the fit, where new rows could mislead."""
        description, rows = self.description, self.description.rows
        if set(description.row_latents) == set(axes):
            return self
        others = {n: a for n, a in rows.site_axes.items() if n not in description.latents}
        rows = Rows(rows.count, others | dict(axes), entangled="they differ from the fitted rows")
        return replace(self, description=replace(description, rows=rows))

    def in_memory(self) -> Data:
        """Every row at once."""
        if self.loader is None:
            return self.data
        blocks = [block.tensors for block in self.blocks()]
        axes = self.description.rows.input_axes
        return self.data.with_tensors(
            [
                torch.cat([block[name] for block in blocks], axes[name]) if name in axes else tensor
                for name, tensor in blocks[0].items()
            ]
        )


def split_pair(name: str, data: Any) -> tuple[Any, Any]:
    """`x` and `y` from the option `name`, which is a pair or a `DataLoader`."""
    if isinstance(data, DataLoader):
        return data, None
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError(f"{name} must be a pair (x, y) or a DataLoader")
    return data[0], data[1]


def load_dataset(
    model: Callable[..., Any],
    x: Any,
    y: Any,
    parameters: Parameters,
    seed: int,
    *,
    hidden: Hidden | None = None,
    outputs: Mapping[str, int | None] | None = None,
    given: Collection[str] | None = None,
    trained: bool = False,
) -> tuple[Dataset, Parameters]:
    """Bind and describe the user's `x` and `y`; the parameters gain those that the model makes.

    `x` may be `Data` that are bound already.
    """
    if not callable(model):
        raise TypeError(f"the model must be a Pyro model or a BNN, not {type(model).__name__}")
    loader = x if isinstance(x, DataLoader) else None
    if isinstance(x, Data):
        data = x
    elif loader is None:
        data = bind(model, x, y, hidden=hidden.targets if hidden else ())
    elif y is not None:
        raise TypeError("a DataLoader stands for both x and y, so y must be left out")
    else:
        first = next(_epoch(_in_order(loader), 0), None)
        if first is None:
            raise ValueError("the DataLoader gives no batch")
        data = _bind_batch(model, first, hidden)
    data = data.with_tensors([tensor.detach() for tensor in data.tensors.values()])
    for name, tensor in data.tensors.items():
        if tensor.dim() and not len(tensor):
            raise ValueError(f"{name} has no rows")
    found: list[Description] = []
    parameters = parameters.extended(
        lambda: found.append(describe(model, data, outputs=outputs, given=given)),
        seed,
        trained=trained,
    )
    description = found[0]
    description.require_every_row()
    dataset = Dataset(description, data, loader, hidden)
    if loader is None:
        return dataset, parameters
    obstacle = description.obstacle if hidden is None else description.rows.entangled
    if description.rows.count == 1 and _row_indices(loader) is not None:
        # One row a batch shows nothing about the rows, so two stand in for it.
        pairs = _in_order(loader, batch_size=2)
        if loader.batch_size == 1 and len(pairs.sampler) > 1:  # type: ignore[arg-type]
            dataset, parameters = load_dataset(
                model, pairs, None, parameters, seed, hidden=hidden, outputs=outputs, given=given
            )
            return replace(dataset, loader=loader), parameters
    if obstacle is not None:
        raise ValueError(f"a DataLoader cannot serve this model: {obstacle}")
    indices = _row_indices(loader)
    count = len(indices or ()) or sum(map(description.count_rows, dataset.batches(loader, 0)))
    description = replace(description, rows=replace(description.rows, count=count))
    return replace(dataset, description=description), parameters


def _bind_batch(model: Callable[..., Any], batch: Any, hidden: Hidden | None) -> Data:
    """A batch is `(x, y)`, `(x1, x2, ..., y)`, a dict of keywords, or inputs alone."""
    x, y = batch, None
    if isinstance(batch, list | tuple):
        unlabelled = len(batch) == 1 or (hidden is not None and len(batch) == hidden.arity > 1)
        *inputs, y = (*batch, None) if unlabelled else batch
        x = inputs[0] if len(inputs) == 1 else tuple(inputs)
    return bind(model, x, y) if hidden is None else bind(model, x, None, hidden=hidden.targets)


def _epoch(loader: DataLoader, seed: int) -> Iterator[Any]:
    """One pass whose shuffling and augmentation follow `seed`."""
    end = object()
    with seeded(seed):
        batches = iter(loader)
    for position in range(2**63):
        with seeded(derive_seed(seed, position)):
            batch = next(batches, end)
        if batch is end:
            return
        yield batch


def _row_indices(loader: DataLoader) -> Sequence[int] | None:
    """The items of the dataset that the loader draws from, where it says so."""
    if loader.batch_size is None or isinstance(loader.dataset, IterableDataset):
        return None
    if isinstance(loader.sampler, WeightedRandomSampler):
        raise ValueError(
            "a WeightedRandomSampler would fit reweighted data; use a uniform sampler, and weight "
            "rows in the model with poutine.scale"
        )
    if isinstance(loader.sampler, RandomSampler | SequentialSampler):
        return range(len(loader.sampler.data_source))
    with seeded(0):
        return sorted(loader.sampler)


def _in_order(loader: DataLoader, batch_size: int | None = None) -> DataLoader:
    """The same rows, unshuffled, with none dropped."""
    indices = _row_indices(loader)
    if indices is None:
        return loader
    return DataLoader(
        loader.dataset,
        batch_size or loader.batch_size,
        sampler=indices,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
    )
