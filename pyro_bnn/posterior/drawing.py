"""The first part of a posterior: its draws, and the model on rows under them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..model.bnn import BNN
from ..model.data import Data, bind, column_names, first_value
from ..model.dataset import Dataset, Hidden, load_dataset
from ..model.description import BLOCK_ELEMENTS, Description
from ..model.faults import require_reads_targets
from ..model.parameters import Parameters
from ..model.sites import is_deterministic, run
from ..runtime import derive_seed, require_count, resolve_seed
from .evaluation import Evaluation, Runner, concatenate
from .gaussian.trace import Recent, signature
from .new_rows import Rows
from .outline import Outline, plain_columns
from .outputs import mean_of
from .vectorise import Tensors, map_draws


class Drawing(ABC):
    """A kind of posterior writes `_chunks` and `_shapes`; all else follows from those."""

    chains = 1
    """How many chains the draws come in; those of a guide are independent."""
    _kept: tuple[Any, list[Tensors]] = None, []

    def __init__(
        self, model: Callable[..., Any], parameters: Parameters, dataset: Dataset | None
    ) -> None:
        self._model = model
        self._parameters = parameters
        self._dataset = dataset

    @abstractmethod
    def _chunks(self, count: int, seed: int) -> Iterator[Tensors]:
        """`count` draws of the latent sites, a few at a time, and the same for the same seed."""

    @property
    @abstractmethod
    def _shapes(self) -> dict[str, torch.Size]:
        """The shape of each site that `_chunks` draws."""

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
            where = "" if self._outline is None else " to load"
            raise ValueError(f"this needs the rows that were fitted: pass data=(x, y){where}")
        return self._dataset

    def sample(self, n: int, *, seed: int | None = None) -> dict[str, Tensor]:
        """`n` draws of each latent site, and of deterministic sites without rows; draws first."""
        n, seed = require_count("n", n), resolve_seed(seed)
        draws = concatenate(self._chunks(n, seed))
        outline = self._outline
        if outline is None or outline.example is None or not outline.derived:
            return draws
        names = outline.derived
        evaluation = self._evaluation(outline.example, n, seed)
        blocks = evaluation.blocks(lambda sites: {name: sites[name]["value"] for name in names})
        return draws | concatenate(next(blocks))

    def functions(
        self, n: int, *, site: str | None = None, seed: int | None = None
    ) -> list[Callable[[Any], Tensor]]:
        """`n` fixed draws, each a differentiable function from `x` to the likelihood's mean."""
        n, seed = require_count("n", n), resolve_seed(seed)
        draws = concatenate(self._chunks(n, seed))
        draws = {name: value for name, value in draws.items() if name not in self._row_latents}
        if self._outline is not None:
            site = self._outline.choose_site(site)

        def function(index: int, x: Any) -> Tensor:
            values = {name: value[index] for name, value in draws.items()}
            data = bind(self._model, self._checked(x), None, hidden=self._hidden.targets)
            if self._outline is None:  # No run has shown the type that the model takes them in.
                values = _like_first(values, self._model, data)
            runner = self._runner
            one = (
                runner(self._model, self._parameters, data) if runner else partial(run, self._model)
            )
            with self._parameters.running(derive_seed(seed, 2, index)):
                sites = one(data, values)
            name = site or [n for n in sites if not is_deterministic(sites[n])][-1]
            lacking = [n for n, m in sites.items() if not (m["is_observed"] or n in values)][:-1]
            if lacking and self._outline is None:
                raise ValueError(f"there are no draws of the site {lacking[0]!r}; pass data=(x, y)")
            msg = sites[name]
            return msg["value"] if is_deterministic(msg) else mean_of(msg)

        return [partial(function, index) for index in range(n)]

    def evaluation(self, *, draws: int | None, seed: int) -> Evaluation:
        """The model on the fitted rows, under this posterior."""
        return self._evaluation(self.dataset, self._count(draws), seed)

    def _evaluation(self, dataset: Dataset, count: int, seed: int) -> Evaluation:
        chunks, rows = partial(self._chunks, count, seed), (dataset, self._parameters)
        return Evaluation(*rows, chunks, count, seed, new_rows=False, runner=self._runner)

    def by_chain(self, draws: Tensor) -> Tensor:
        """Split the first axis into chains and draws."""
        chains = self.chains if len(draws) % self.chains == 0 else 1
        return draws.reshape(chains, -1, *draws.shape[1:])

    @cached_property
    def _outline(self) -> Outline | None:
        """None only where the model has never met data."""
        return None if self._dataset is None else Outline.of(self._dataset)

    @property
    def _hidden(self) -> Hidden:
        return Hidden() if self._outline is None else self._outline.hidden

    @property
    def _row_latents(self) -> dict[str, int]:
        return {} if self._outline is None else self._outline.row_latents

    @property
    def _size(self) -> int:
        return sum(shape.numel() for shape in self._shapes.values())

    @property
    def _default_draws(self) -> int:
        return min(1000, max(100, 10**8 // self._size))

    def _count(self, draws: int | None) -> int:
        return self._default_draws if draws is None else require_count("draws", draws)

    @property
    def _draws_read_rows(self) -> bool:
        """Whether one draw may take a pass over all rows at once."""
        return self.dataset.description.obstacle is not None

    @property
    def _draw_elements(self) -> int:
        """The size of the largest tensor that a draw makes, where that exceeds the model's own."""
        return 0

    @cached_property
    def _chunk_size(self) -> int:
        """How many draws share a seed, which is why it is saved."""
        cost = self._size
        if self._dataset is not None and self._draws_read_rows:
            description = self._dataset.description
            cost += max(description.rows.count * description.row_cost, self._draw_elements)
        return min(250, max(1, BLOCK_ELEMENTS // cost))

    def _fresh_chunks(
        self, draw: Callable[[], Tensors], count: int, seed: int
    ) -> Iterator[Tensors]:
        """Run the Pyro code `draw` `count` times."""
        for start in range(0, count, self._chunk_size):
            with self._parameters.running(derive_seed(seed, 0, start)):
                chunk = map_draws(lambda _: draw(), {}, min(self._chunk_size, count - start))
            yield chunk

    def _kept_chunks(self, draw: Callable[[], Tensors], count: int, seed: int) -> Iterator[Tensors]:
        """The same for `_chunks`, which each block of rows and each later pass asks for again."""
        chunks = self._fresh_chunks(draw, count, seed)
        wanted = isinstance(self._model, BNN) or self._draw_elements
        if not wanted or count * self._size > BLOCK_ELEMENTS:
            return chunks
        if (kept := self._kept)[0] != (count, seed):
            kept = self._kept = (count, seed), list(chunks)
        return iter(kept[1])

    @property
    def _runner(self) -> Runner | None:
        """What draws go through by default, if not the model itself."""
        return None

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
        count = self._count(draws)
        # Targets must be checked, and the sites of any other model may follow the inputs' values.
        if y is None and isinstance(model, BNN) and self._fitted_apart:
            rows = self._known_rows(model, x, y, hidden=hidden)
        else:
            rows = self._rows(model, x, y, seed=seed, hidden=hidden)
        chunks = partial(self._chunks, count, seed)
        return Evaluation(*rows, chunks, count, seed, True, progress, runner=self._runner)

    def _rows(
        self,
        model: Callable[..., Any],
        x: Any,
        y: Any,
        *,
        seed: int = 0,
        hidden: Hidden | None = None,
    ) -> Rows:
        outline = self._outline
        dataset, parameters = load_dataset(
            model,
            self._checked(x),
            y,
            self._parameters,
            seed,
            hidden=hidden,
            outputs=None if outline is None else outline.outputs,
            given=self._shapes.keys(),
        )
        if outline is not None:
            dataset = dataset.with_row_latents(outline.row_latents)
        self._check_rows(dataset)
        if y is not None:
            require_reads_targets(dataset, parameters)
        return Rows(dataset, parameters)

    @property
    def _fitted_apart(self) -> bool:
        return self._dataset is not None and self._dataset.description.obstacle is None

    @cached_property
    def _descriptions(self) -> Recent[tuple[Description, Parameters]]:
        """By the model and the data's signature."""
        return Recent()

    def _known_rows(
        self, model: Callable[..., Any], x: Any, y: Any, *, hidden: Hidden | None = None
    ) -> Rows:
        """As `_rows`, but the model is described only once for data of one shape."""
        if isinstance(x, DataLoader):
            return self._rows(model, x, y, hidden=hidden)
        data = bind(model, self._checked(x), y, hidden=hidden.targets if hidden else ())
        key = id(model), signature(data)
        if (known := self._descriptions.get(key)) is None:
            dataset, parameters = self._rows(model, x, y, hidden=hidden)
            known = self._descriptions[key] = dataset.description, parameters
        data = data.with_tensors([tensor.detach() for tensor in data.tensors.values()])
        return Rows(Dataset(known[0], data, None, hidden), known[1])

    def _checked(self, x: Any) -> Any:
        given, fitted = plain_columns(column_names(x)), self._outline and self._outline.columns
        if given and fitted and given != fitted:
            raise ValueError(f"x has the columns {given}, but the fit had {fitted}, in that order")
        return x

    def _check_rows(self, dataset: Dataset) -> None:  # noqa: B027
        """Refuse a model that the posterior turns out not to fit."""


def _like_first(values: Tensors, model: Callable[..., Any], data: Data) -> Tensors:
    """In the type and on the device of the first number that the model draws."""
    with suppress(KeyError):  # It first asks for a `pyro.param` that only the posterior has.
        if (like := first_value(model, data)) is not None:
            return {
                n: v.to(like if v.is_floating_point() else like.device) for n, v in values.items()
            }
    return values
