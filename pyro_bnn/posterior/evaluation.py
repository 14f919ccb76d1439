"""A model run on rows under a posterior's draws, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from ..model.data import Data
from ..model.dataset import Dataset
from ..model.description import BLOCK_ELEMENTS, Description
from ..model.parameters import Parameters
from ..model.sites import Message, run, total_log_prob
from ..runtime import derive_seed, progress_bar
from .input_noise import InputNoise
from .network import NetworkModel
from .vectorise import Tensors, map_draws

_CACHE_SHARE = 4
"""A CPU takes draws in this share of a block, which stays in its cache and in memory it holds."""

Read = Callable[[dict[str, Message]], Tensors]
"""From the sites of one run to the tensors wanted from it."""

Run = Callable[[Data, Tensors], dict[str, Message]]
"""From rows and one draw of the latent sites to the model's sites."""

Runner = Callable[[Callable[..., Any], Parameters, Data], Run]
"""Makes a `Run` of something other than the model, for rows like those given."""


class Runs(Protocol):
    """Runs of a model, of which a prediction is the mixture."""

    @property
    def description(self) -> Description: ...

    @property
    def dataset(self) -> Dataset: ...

    @property
    def parameters(self) -> Parameters: ...

    @property
    def count(self) -> int: ...

    @property
    def seed(self) -> int: ...

    def with_copies(self, copies: int) -> "Runs": ...

    def blocks(self, read: Read, row_cost: int = 0) -> Iterator[Iterator[Tensors]]: ...


def count_draws(chunk: Mapping[str, Tensor]) -> int:
    return len(next(iter(chunk.values())))


def concatenate(parts: Iterable[Tensors], axes: Mapping[str, int] | int = 0) -> Tensors:
    """Join each tensor along its axis. One that `axes` leaves out is taken from the first part."""
    parts = list(parts)
    if isinstance(axes, int):
        axes = dict.fromkeys(parts[0], axes)
    return {
        name: torch.cat([part[name] for part in parts], axes[name]) if name in axes else first
        for name, first in parts[0].items()
    }


def gather(chunks: Iterable[Tensors], count: int) -> Tensors:
    """Join `count` draws as they come. Kept chunks would pin the freed memory between them."""
    whole: Tensors = {}
    done = 0
    for chunk in chunks:
        whole = whole or {name: v.new_empty(count, *v.shape[1:]) for name, v in chunk.items()}
        for name, value in chunk.items():
            whole[name][done : done + len(value)] = value
        done += count_draws(chunk)
    assert done == count
    return whole


def read_misfit(description: Description, sites: dict[str, Message]) -> Tensors:
    """A block's negative log likelihood, with an axis along which to collect the blocks."""
    terms = torch.stack([total_log_prob(sites[name]) for name in description.scored_axes])
    return {"misfit": -terms.sum(0, keepdim=True)}


@dataclass(frozen=True)
class Evaluation:
    """Draws are asked for again, by their seed, for each block of rows."""

    dataset: Dataset
    parameters: Parameters
    chunks: Callable[[], Iterator[Tensors]]
    """The same draws on every call."""
    count: int
    seed: int
    new_rows: bool
    """Whether the rows are other than those fitted, so their own latents follow the prior."""
    progress: bool | None = False
    copies: int = 1
    """How many values `read` makes of each element of a site."""
    runner: Runner | None = None
    """What runs a block of rows in place of the model itself."""
    noise: InputNoise = field(default_factory=lambda: InputNoise({}))
    parts: tuple["Evaluation", ...] = ()
    """Those that it is a mixture of, if any."""

    def changed(self, **changes: Any) -> "Evaluation":
        return replace(
            self, parts=tuple(replace(part, **changes) for part in self.parts), **changes
        )

    @property
    def description(self) -> Description:
        return self.dataset.description

    def with_copies(self, copies: int) -> "Evaluation":
        return replace(self, copies=copies)

    def blocks(self, read: Read, row_cost: int = 0) -> Iterator[Iterator[Tensors]]:
        """For each block of rows, `read` over chunks of draws. A row keeps `row_cost` elements."""
        description = self.dataset.description
        whole = bool(description.row_latents) and not self.new_rows
        cost = max(row_cost, description.row_cost * self.copies)
        with progress_bar("predict", self.count * description.rows.count, self.progress) as bar:
            blocks = self.noise.beside(self.dataset, self.dataset.blocks(cost, whole=whole))
            for index, block in enumerate(blocks):
                yield self._over_draws(read, *block, derive_seed(self.seed, 1, index), bar.update)

    def collect(self, read: Read, axes: Mapping[str, int]) -> Tensors:
        """`read` for every draw and row, draws first. `axes` are those of the rows in one run."""
        shifted = {name: axis + 1 for name, axis in axes.items()}
        return concatenate((gather(block, self.count) for block in self.blocks(read)), shifted)

    def run_on(self, block: Data) -> Run:
        model = self.description.model
        if self.runner is None:
            return partial(run, model)
        return self.runner(model, self.parameters, block)

    def conformed(self, chunk: Tensors) -> Tensors:
        """The draws as the model takes them."""
        redrawn = self.description.row_latents if self.new_rows else []
        return self.description.conform({n: v for n, v in chunk.items() if n not in redrawn})

    def _over_draws(
        self,
        read: Read,
        block: Data,
        noise: InputNoise,
        seed: int,
        advance: Callable[[int], object],
    ) -> Iterator[Tensors]:
        description = self.dataset.description
        rows = description.count_rows(block)
        on_cpu = all(site.typical.is_cpu for site in description.latents.values())
        elements = BLOCK_ELEMENTS // (_CACHE_SHARE if on_cpu else 1)
        network = (
            None if self.runner or noise.variances else NetworkModel.of(description, self.count)
        )
        size = max(1, elements // (rows * (network or description).row_cost * self.copies))
        one, done = partial(run, network) if network else self.run_on(block), 0
        for chunk in self.chunks():
            total = count_draws(chunk)
            values = self.conformed(chunk)
            for start in range(0, total, size):
                count = min(size, total - start)
                with self.parameters.running(derive_seed(seed, done)):
                    results = map_draws(
                        lambda draw: read(one(noise.perturbed(block), draw)),
                        {name: value[start : start + count] for name, value in values.items()},
                        count,
                    )
                done += count
                advance(count * rows)
                yield results
