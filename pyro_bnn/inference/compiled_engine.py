"""SVI steps in XLA: the recorded ELBO, differentiated by JAX and stepped by optax in one loop."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from jax import Array
from torch import Tensor

from ..compile import CompileError
from ..compile.backend import CPU_QUICK_HINTS, jax_device, jit, on_device, to_jax, to_torch
from ..compile.function import CACHE_SIZE, Compiled
from ..compile.graph import Graph
from ..compile.keys import random_key
from ..compile.translate import evaluate
from ..model.data import Data
from ..objectives.compiling import compile_checked, nudged
from .batches import Loaded, Shuffled
from .training import BETAS, Training

_ADAM = optax.scale_by_adam(*BETAS)
_MAX_STEPS_A_CALL = 1024
_MAX_SHAPES = 3
# Compile time grows with the operators, and a long unrolled recurrence has very many.
_MAX_OPERATORS = 20_000


class _Call(NamedTuple):
    engine: "CompiledEngine"
    program: Compiled
    steps: int
    arguments: tuple[Any, ...]


class CompiledEngine:
    """Raises `CompileError`, with no step lost, on meeting a program that it cannot run.

    Unless it is `alone`, it leaves its loop to be compiled by `advance_together`.
    """

    name = "compiled"

    def __init__(self, training: Training, *, only_if_faster: bool, alone: bool) -> None:
        self.training, self.only_if_faster, self.alone = training, only_if_faster, alone
        values = training.parameters.values
        self.device = next(iter(values.values())).device
        self.optimizer = _ADAM if training.optimizer is None else training.optimizer
        self.programs: dict[str, Compiled] = {}
        batches = training.batches
        description, data = batches.dataset.description, batches.dataset.data
        self.axes: tuple[int, ...] = ()
        self.inputs: list[str] = []
        self.capacity, self.width = _MAX_STEPS_A_CALL, 0
        if isinstance(batches, Shuffled):
            self.inputs = list(description.rows.input_axes)
            self.axes = tuple(description.rows.input_axes.values())
            self.capacity, self.width = min(self.capacity, 2**17 // batches.size + 1), batches.size
        with on_device(self.device):
            arrays = [to_jax(value) for value in values.values()]
            # The loop returns arrays that are tied to their device, and is compiled for that kind.
            moments = _initial_state(self.optimizer)(arrays)
            self.state = jax.device_put((arrays, moments), jax_device(self.device))
            self.data = [to_jax(data.tensors[name].to(self.device)) for name in self.inputs]
            self.key = random_key(training.seed)
        if isinstance(batches, Loaded):
            self.inputs, self.capacity = list(data.tensors), 1
            self._program_for(data)
        elif isinstance(batches, Shuffled):
            rows = np.random.default_rng(0).integers(description.rows.count, size=(2, batches.size))
            self.programs[""] = self._compile(batches.take(rows[0]), batches.take(rows[1]))
        else:
            self.programs[""] = self._compile(data, data)

    @property
    def kind(self) -> Any:
        """Engines of one kind can `advance_together`."""
        return self._loop_key(self.programs[""]) if "" in self.programs else self

    def advance(self, start: int, rates: np.ndarray) -> np.ndarray:
        return advance_together([self], [start], [rates])[0]

    def values(self) -> dict[str, Tensor]:
        return dict(zip(self.training.parameters.values, map(to_torch, self.state[0]), strict=True))

    def _arrays(self, batch: Data) -> list[Array]:
        with on_device(self.device):
            return [to_jax(tensor.to(self.device)) for tensor in batch.tensors.values()]

    def _loop_key(self, program: Compiled) -> tuple[Any, ...]:
        return program.graph, self.optimizer, self.training.particles, self.axes, self.device

    def _next_call(self, start: int, rates: np.ndarray) -> _Call:
        batches, rates = self.training.batches, rates[: self.capacity]
        rows = batches.rows(len(rates)) if isinstance(batches, Shuffled) else None
        if not isinstance(batches, Loaded):
            return self._call(self.programs[""], self.data, start, rates, rows)
        batch = batches.next()
        return self._call(self._program_for(batch), self._arrays(batch), start, rates)

    def _call(
        self,
        program: Compiled,
        data: list[Array],
        start: int,
        rates: np.ndarray,
        rows: np.ndarray | None = None,
    ) -> _Call:
        # A user's optimiser brings its own sign and rate.
        factors = np.ones((self.capacity, 2))
        factors[: len(rates), 1] = rates[:, 1]
        if self.training.optimizer is None:
            factors[: len(rates), 0] = -rates[:, 0]
        positions = np.zeros((self.capacity, self.width), np.int32)
        if rows is not None:
            positions[: len(rows)] = rows
        arguments = data, program.constants, self.key, start, len(rates), factors, positions
        return _Call(self, program, len(rates), arguments)

    def _program_for(self, batch: Data) -> Compiled:
        """A loader's batches may differ in shape, and in what they hold beside tensors."""
        specs = [f"{tuple(t.shape)} {t.dtype}" for t in batch.tensors.values()]
        kind = repr(batch.with_tensors(specs).arguments)  # type: ignore[arg-type]
        if kind not in self.programs:
            if len(self.programs) == _MAX_SHAPES:
                raise CompileError(f"the loader's batches come in more than {_MAX_SHAPES} shapes")
            description = self.training.batches.dataset.description
            rows = torch.arange(description.count_rows(batch)).roll(1)
            self.programs[kind] = self._compile(
                batch, batch.take(description.rows.input_axes, rows)
            )
        return self.programs[kind]

    def _compile(self, batch: Data, other: Data) -> Compiled:
        training = self.training
        parameters = training.parameters.with_values(self.values())
        varying, others = ([each.tensors[name] for name in self.inputs] for each in (batch, other))

        def warm_up(program: Compiled) -> None:
            if self.only_if_faster:
                _require_faster(program.graph, self.device)
            if self.alone:
                data = self._arrays(batch) if isinstance(training.batches, Loaded) else self.data
                _run([self._call(program, data, 0, np.empty((0, 2)))])

        return compile_checked(
            lambda *_: training.terms(batch),
            [*parameters.learned, *varying],
            lambda: [*map(nudged, parameters.values.values()), *others],
            parameters,
            warm_up,
        )


def advance_together(
    engines: Sequence[CompiledEngine], starts: Sequence[int], rates: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """`advance` for engines of one kind, in one program. Each takes its own number of steps."""
    return _run(list(map(CompiledEngine._next_call, engines, starts, rates)))


def _run(calls: Sequence[_Call]) -> list[np.ndarray]:
    first = calls[0].engine
    loop = _loop(*first._loop_key(calls[0].program), len(calls) > 1)
    states, arguments = [call.engine.state for call in calls], [call.arguments for call in calls]
    with on_device(first.device):
        if len(calls) == 1:
            states[0], history = loop(states[0], arguments[0])
            histories = np.asarray(history)[None]
        else:
            stack, take = _stacking(first.device)
            stacked, history = loop(stack(states), stack(arguments))
            states, histories = [take(stacked, i) for i in range(len(calls))], np.asarray(history)
    for call, state in zip(calls, states, strict=True):
        call.engine.state = state
    return [history[: call.steps] for call, history in zip(calls, histories, strict=True)]


def _require_faster(graph: Graph, device: torch.device) -> None:
    if device.type == "cpu" and "convolution" in graph.operators:
        raise CompileError("on a CPU, torch runs convolutions faster than XLA")
    if len(graph.nodes) > _MAX_OPERATORS:
        raise CompileError(f"its {len(graph.nodes):,} operators would take too long to compile")


@lru_cache(CACHE_SIZE)
def _initial_state(optimizer: Any) -> Callable[..., Any]:
    return jax.jit(optimizer.init)


@lru_cache(CACHE_SIZE)
def _loop(
    graph: Graph,
    optimizer: Any,
    particles: int,
    axes: tuple[int, ...],
    device: torch.device,
    stacked: bool,
) -> Callable[..., Any]:
    """The steps as one program. Their number is an argument, so it is compiled once."""

    def objective(
        values: Sequence[Array],
        batch: Sequence[Array],
        constants: list[Array],
        key: Array,
        weight: Array,
    ) -> tuple[Array, Array]:
        particle = partial(evaluate, graph, [*values, *batch], constants)
        if particles == 1:
            terms = particle(key)
        else:
            terms = [term.mean() for term in jax.vmap(particle)(jax.random.split(key, particles))]
        return weight.astype(terms[1].dtype) * terms[1] + terms[2], jnp.stack(terms)

    def run(state: Any, arguments: tuple[Any, ...]) -> Any:
        data, constants, key, start, count, factors, rows = arguments

        def step(i: Array, carry: Any) -> Any:
            (values, moments), history = carry
            batch = data
            if axes:
                batch = [
                    jnp.take(x, rows[i], a, mode="clip") for x, a in zip(data, axes, strict=True)
                ]
            gradients, terms = jax.grad(objective, has_aux=True)(
                values, batch, constants, jax.random.fold_in(key, start + i), factors[i, 1]
            )
            updates, moments = optimizer.update(gradients, moments, values)
            values = [
                value + factors[i, 0].astype(value.dtype) * update.astype(value.dtype)
                for value, update in zip(values, updates, strict=True)
            ]
            return (values, moments), history.at[i].set(terms.astype(history.dtype))

        return jax.lax.fori_loop(0, count, step, (state, jnp.zeros((len(factors), 3))))

    def run_stacked(states: Any, arguments: Any) -> Any:
        # A CPU gains nothing from wider arrays, and in turns a fit that is over costs nothing.
        width = None if device.type == "cpu" else len(arguments[-1])
        return jax.lax.map(lambda own: run(*own), (states, arguments), batch_size=width)

    return jit(run_stacked if stacked else run, device, donate_argnums=0)


@lru_cache(CACHE_SIZE)
def _stacking(device: torch.device) -> tuple[Any, Any]:
    """Apart from the loop, whose compilation they would slow."""

    def stack(trees: list[Any]) -> Any:
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)

    def take(tree: Any, index: int) -> Any:
        return jax.tree.map(itemgetter(index), tree)

    return jit(stack, device, CPU_QUICK_HINTS), jit(take, device, CPU_QUICK_HINTS)
