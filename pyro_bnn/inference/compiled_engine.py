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
from jax.typing import ArrayLike
from torch import Tensor

from ..compile import CompileError
from ..compile.backend import (
    CPU_QUICK_HINTS,
    CPU_SVI_HINTS,
    gradient_hints,
    jax_device,
    jit,
    on_device,
    to_jax,
    to_torch,
    tree_from_torch,
    tree_to_torch,
)
from ..compile.frozen import FrozenOptimizer
from ..compile.function import CACHE_SIZE, Compiled
from ..compile.graph import Graph
from ..compile.keys import random_key
from ..compile.translate import evaluate
from ..objectives.compiling import compile_checked, nudged
from .feeds import make_feed
from .payoff import prefers_turns, require_faster
from .training import BETAS, Training

_ADAM = optax.scale_by_adam(*BETAS)
_MAX_SHAPES = 3
# Particles in turns are up to twice as quick unrolled, but each is then compiled.
_MAX_UNROLLED = 4


class _Plan(NamedTuple):
    """Some steps. Each call of the loop takes `stride` of them."""

    start: ArrayLike
    stride: ArrayLike
    factors: ArrayLike
    """For each step, what multiplies the update and the likelihood."""
    rows: ArrayLike


class _Tape(NamedTuple):
    """How many of a plan's steps are done, and the terms of each."""

    done: ArrayLike
    history: ArrayLike


class CompiledEngine:
    """Raises `CompileError`, with no step lost, on meeting a program that it cannot run.

    Unless it is `alone`, it leaves its loop to be compiled by `advance_together`.
    """

    def __init__(
        self,
        training: Training,
        values: dict[str, Tensor],
        state: Any,
        *,
        only_if_faster: bool,
        alone: bool,
        steps: int | None = None,
    ) -> None:
        # A fit that resumes keeps its engine, and refits and sweeps share their compilation.
        self.steps = steps if state is None and alone and not training.warm else None
        self.training, self.only_if_faster, self.alone = training, only_if_faster, alone
        self.device = next(iter(values.values())).device
        if any(value.device != self.device for value in values.values()):
            raise CompileError("its parameters lie on several devices")
        self.programs: dict[str, Compiled] = {}
        self.kinds: list[str] = [] if state is None else state["kinds"]
        with on_device(self.device):
            self.feed = make_feed(training)
            self.optimizer: Any = _ADAM
            if training.optimizer is not None:
                self.optimizer = FrozenOptimizer(training.optimizer, list(values.values()))
            arrays = [to_jax(value) for value in values.values()]
            moments = _initial_state(self.optimizer)(arrays)
            if state is not None:
                moments = tree_from_torch(state["moments"], moments, self.device)
            # The loop returns arrays that are tied to their device, and is compiled for that kind.
            self.carry = jax.device_put((arrays, moments), jax_device(self.device))
            self.key = random_key(training.seed)
            self._program()

    @property
    def kind(self) -> Any:
        """Engines of one kind can `advance_together`."""
        return self._loop_key(self._program()) if self.feed.steps_a_call > 1 else self

    def advance(self, start: int, rates: np.ndarray) -> np.ndarray:
        rates, done = rates[: self.feed.capacity], 0
        with on_device(self.device):
            plan, tape = self._plan(start, rates)
            while done < len(rates):
                try:
                    program = self._program()
                except CompileError:
                    if done:  # The next call meets the same batch.
                        break
                    raise
                tape = self._call(program, plan, tape)
                self.feed.move_on()
                done = min(done + self.feed.steps_a_call, len(rates))
            return np.asarray(tape.history)[:done]

    def values(self) -> dict[str, Tensor]:
        return dict(zip(self.training.parameters.values, map(to_torch, self.carry[0]), strict=True))

    def state(self) -> Any:
        return {"moments": tree_to_torch(self.carry[1]), "kinds": self.kinds}

    def _loop_key(self, program: Compiled) -> tuple[Any, ...]:
        return program.graph, self.optimizer, self.training.particles, self.feed.axes, self.device

    def _plan(self, start: int, rates: np.ndarray) -> tuple[_Plan, _Tape]:
        feed, steps = self.feed, len(rates)
        # A user's optimiser brings its own sign and rate.
        factors = np.ones((feed.capacity, 2))
        factors[:steps, 1] = rates[:, 1]
        if self.training.optimizer is None:
            factors[:steps, 0] = -rates[:, 0]
        scalars = np.array([start, min(steps, feed.steps_a_call), 0])
        plan = _Plan(scalars[0], scalars[1], factors, feed.positions(steps))
        both = plan, _Tape(scalars[2], np.zeros((feed.capacity, 3)))
        # A plan that serves many calls is sent once, and not by each of them.
        return jax.device_put(both, jax_device(self.device)) if feed.steps_a_call == 1 else both

    def _arguments(self, program: Compiled, plan: _Plan, tape: _Tape) -> tuple[Any, ...]:
        return self.feed.arrays(), program.constants, self.key, plan, tape

    def _call(self, program: Compiled, plan: _Plan, tape: _Tape) -> _Tape:
        loop = _loop(*self._loop_key(program), False)
        self.carry, tape = loop(self.carry, self._arguments(program, plan, tape))
        return tape

    def _program(self) -> Compiled:
        """That of the next batch."""
        kind = self.feed.kind()
        if kind not in self.programs:
            if kind not in self.kinds and len(self.kinds) == _MAX_SHAPES:
                raise CompileError(f"the loader's batches come in more than {_MAX_SHAPES} shapes")
            self.programs[kind] = self._compile()
            self.kinds += [kind] * (kind not in self.kinds)
        return self.programs[kind]

    def _compile(self) -> Compiled:
        training, parameters = self.training, self.training.parameters
        batch, weights, inputs, others = self.feed.example()

        def vet(program: Compiled) -> None:
            if self.only_if_faster:
                require_faster(program.graph, self.device, self.steps)

        def warm_up(program: Compiled) -> None:
            if self.alone:
                self._call(program, *self._plan(0, np.empty((0, 2))))

        return compile_checked(
            lambda *_: training.terms(batch, weights),
            [*parameters.learned, *inputs],
            lambda: [*map(nudged, parameters.values.values()), *others],
            parameters,
            warm_up,
            vet,
        )


def advance_together(
    engines: Sequence[CompiledEngine], starts: Sequence[int], rates: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """`advance` for engines of one kind, in one program. Each takes its own number of steps."""
    first = engines[0]
    rates = [own[: first.feed.capacity] for own in rates]
    stack, take = _stacking(first.device)
    with on_device(first.device):
        arguments = [
            engine._arguments(engine._program(), *engine._plan(start, own))
            for engine, start, own in zip(engines, starts, rates, strict=True)
        ]
        loop = _loop(*first.kind, True)
        carries, tapes = loop(stack([engine.carry for engine in engines]), stack(arguments))
        for index, engine in enumerate(engines):
            engine.carry = take(carries, index)
    return [terms[: len(own)] for terms, own in zip(np.asarray(tapes.history), rates, strict=True)]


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
        weight: Array,
        key: Array,
    ) -> tuple[Array, Array]:
        particle = partial(evaluate, graph, [*values, *batch], constants)
        terms = [term.mean() for term in jax.vmap(particle)(key)] if key.ndim else particle(key)
        return weight.astype(terms[1].dtype) * terms[1] + terms[2], jnp.stack(terms)

    def estimate(key: Array, *arguments: Any) -> Any:
        """The gradients and the terms, averaged over the particles."""
        at = partial(jax.grad(objective, has_aux=True), *arguments)
        if particles == 1:
            return at(key)
        keys = jax.random.split(key, particles)
        if not prefers_turns(graph, device):
            return at(keys)

        def add(total: Any, key: Array) -> Any:
            return jax.tree.map(lambda a, b: a + b / particles, total, at(key)), None

        zeros = jax.tree.map(jnp.zeros_like, (arguments[0], jax.eval_shape(at, key)[1]))
        return jax.lax.scan(add, zeros, keys, unroll=particles <= _MAX_UNROLLED)[0]

    def run(state: Any, arguments: tuple[Any, ...]) -> Any:
        data, constants, key, (start, stride, factors, rows), (done, history) = arguments

        def step(i: Array, carry: Any) -> Any:
            (values, moments), history = carry
            picked = zip(data, axes, strict=False)
            batch = [jnp.take(x, rows[i], a, mode="clip") for x, a in picked] + data[len(axes) :]
            gradients, terms = estimate(
                jax.random.fold_in(key, start + i), values, batch, constants, factors[i, 1]
            )
            updates, moments = optimizer.update(gradients, moments, values)
            values = [
                value + factors[i, 0].astype(value.dtype) * update.astype(value.dtype)
                for value, update in zip(values, updates, strict=True)
            ]
            return (values, moments), history.at[i].set(terms.astype(history.dtype))

        state, history = jax.lax.fori_loop(done, done + stride, step, (state, history))
        return state, _Tape(done + stride, history)

    def run_stacked(states: Any, arguments: Any) -> Any:
        # A CPU gains nothing from wider arrays, and in turns a fit that is over costs nothing.
        width = None if device.type == "cpu" else len(arguments[-1].done)
        return jax.lax.map(lambda own: run(*own), (states, arguments), batch_size=width)

    hints = gradient_hints(graph) | CPU_SVI_HINTS
    return jit(run_stacked if stacked else run, device, hints, donate_argnums=0)


@lru_cache(CACHE_SIZE)
def _stacking(device: torch.device) -> tuple[Any, Any]:
    """Apart from the loop, whose compilation they would slow."""

    def stack(trees: list[Any]) -> Any:
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)

    def take(tree: Any, index: int) -> Any:
        return jax.tree.map(itemgetter(index), tree)

    return jit(stack, device, CPU_QUICK_HINTS), jit(take, device, CPU_QUICK_HINTS)
