"""Drive NumPyro's NUTS kernel from our own compiled loop, one thread for each chain."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from numpyro.infer import NUTS
from torch import Tensor

from ..compile.backend import jit, on_device, to_jax
from ..compile.function import CACHE_SIZE
from ..compile.keys import random_key
from ..posterior.vectorise import Tensors
from ..runtime import Pacer, derive_seed, progress_bar

_MAX_DRAWS_A_CALL = 100


class Settings(NamedTuple):
    warmup: int
    draws: int
    target_accept: float
    max_tree_depth: int
    dense_mass: bool
    dtype: torch.dtype


@dataclass(frozen=True)
class Potential:
    function: Callable[[Array, list[Array]], Array]
    """From the flat latent vector and `constants` to the negative log density."""
    constants: list[Array]
    device: torch.device
    reason: str | None = None
    """Why it runs in torch, if it does."""


class _Chain:
    def __init__(self, potential: Potential, settings: Settings, start: Tensor, seed: int) -> None:
        self.potential = potential
        begin, self.loop = _programs(
            potential.function, settings._replace(draws=0), potential.device
        )
        with on_device(potential.device):
            flat = to_jax(start.to(potential.device, torch.float64))
            self.state = begin(flat, potential.constants, random_key(seed))

    def advance(self, count: int) -> dict[str, np.ndarray]:
        with on_device(self.potential.device):
            self.state, kept = self.loop(self.state, self.potential.constants, count)
            return {name: np.array(np.asarray(value)[:count]) for name, value in kept.items()}


def compile_chain(potential: Potential, settings: Settings, start: Tensor) -> None:
    """Compile once, before several threads would each do so."""
    _Chain(potential, settings, start, 0).advance(0)


def run_chains(
    potential: Potential, settings: Settings, starts: list[Tensor], seed: int, progress: bool | None
) -> tuple[Tensor, Tensors]:
    """The flat draws after warm-up, chain after chain, and their statistics under ArviZ's names."""
    total = settings.warmup + settings.draws
    stop = threading.Event()

    def run(index: int) -> list[dict[str, np.ndarray]]:
        chain = _Chain(potential, settings, starts[index], derive_seed(seed, index))
        pacer, kept, step = Pacer(), [], 0
        while step < total and not stop.is_set():
            end = settings.warmup if step < settings.warmup else total
            count = min(pacer.size, _capacity(len(starts[index])), end - step)
            with pacer:
                found = chain.advance(count)
            if step >= settings.warmup:
                kept.append(found)
            step += count
            bar.update(count)
        return kept

    # Chains that call torch take turns anyway.
    threads = len(starts) if potential.reason is None else 1
    with (
        progress_bar("nuts", total * len(starts), progress) as bar,
        ThreadPoolExecutor(threads) as pool,
    ):
        try:
            parts = [part for kept in pool.map(run, range(len(starts))) for part in kept]
        finally:
            stop.set()
    stats = {name: torch.from_numpy(np.concatenate([p[name] for p in parts])) for name in parts[0]}
    stats["tree_depth"] = stats["n_steps"].log2().long() + 1
    stats["reached_max_treedepth"] = stats["tree_depth"] >= settings.max_tree_depth
    return stats.pop("flat").to(starts[0].device), stats


def _capacity(size: int) -> int:
    return min(_MAX_DRAWS_A_CALL, 2**20 // size + 1)


@lru_cache(CACHE_SIZE)
def _programs(function: Any, settings: Settings, device: torch.device) -> tuple[Any, Any]:
    """A chain's first state, and its loop. Data are arguments, so new data compile nothing."""

    def kernel_at(flat: Array, constants: list[Array], key: Array) -> tuple[NUTS, Any]:
        kernel = NUTS(
            potential_fn=lambda flat: function(flat, constants),
            target_accept_prob=settings.target_accept,
            max_tree_depth=settings.max_tree_depth,
            dense_mass=settings.dense_mass,
        )
        state = kernel.init(key, settings.warmup, flat)
        # The loop returns exact types, and would be compiled again if it were given weak ones.
        return kernel, jax.tree.map(lambda leaf: jnp.array(leaf, jnp.asarray(leaf).dtype), state)

    def summary(state: Any) -> dict[str, Array]:
        return {
            "flat": state.z,
            "lp": -state.potential_energy,
            "energy": state.energy,
            "diverging": state.diverging,
            "n_steps": state.num_steps,
            "acceptance_rate": state.accept_prob,
            "step_size": state.adapt_state.step_size,
        }

    def loop(state: Any, constants: list[Array], count: Array) -> Any:
        kernel = kernel_at(state.z, constants, state.rng_key)[0]

        def step(i: Array, carry: Any) -> Any:
            before, kept = carry
            after = kernel.sample(before, (), {})
            after = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, before)
            return after, {name: kept[name].at[i].set(v) for name, v in summary(after).items()}

        size = _capacity(len(state.z))
        blank = {n: jnp.zeros((size, *v.shape), v.dtype) for n, v in summary(state).items()}
        return jax.lax.fori_loop(0, count, step, (state, blank))

    return jit(lambda *args: kernel_at(*args)[1], device), jit(loop, device)
