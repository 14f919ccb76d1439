"""The chains of one NUTS run, each on a thread of its own."""

import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from jax import Array
from torch import Tensor

from ..compile.backend import on_device, to_jax, tree_from_torch, tree_to_torch
from ..compile.blas import one_blas_thread
from ..compile.keys import random_key
from ..posterior.vectorise import Tensors
from ..runtime import Pacer, derive_seed, progress_bar, uninterrupted
from .kernel import Settings, State, capacity, programs

_SECONDS_BETWEEN_LOOKS = 0.2


@dataclass(frozen=True)
class Potential:
    function: Callable[[Array, list[Array]], Array]
    """From the flat latent vector and `constants` to the negative log density."""
    constants: list[Array]
    device: torch.device
    reason: str | None = None
    """Why it runs in torch, if it does."""


class _Reached(NamedTuple):
    """Replaced as a whole, so that another thread may read it at any time."""

    step: int
    state: State
    kept: tuple[dict[str, np.ndarray], ...]


class _Chain:
    def __init__(self, potential: Potential, settings: Settings, start: Tensor, seed: int) -> None:
        self.potential, self.settings, self.size = potential, settings, len(start)
        begin, self.loop = programs(
            potential.function, settings._replace(draws=0), potential.device
        )
        with on_device(potential.device):
            flat = to_jax(start.to(potential.device, torch.float64))
            self.reached = _Reached(0, begin(flat, potential.constants, random_key(seed)), ())

    def advance(self, most: int) -> None:
        (step, state, kept), (warmup, draws) = self.reached, self.settings[:2]
        count = min(most, capacity(self.size), (warmup if step < warmup else warmup + draws) - step)
        with on_device(self.potential.device):
            state, found = self.loop(state, self.potential.constants, count)
            found = {name: np.array(np.asarray(value)[:count]) for name, value in found.items()}
        self.reached = _Reached(step + count, state, (*kept, found) if step >= warmup else kept)

    def run(self, stop: threading.Event, pacer: Pacer) -> None:
        while self.reached.step < self.settings.warmup + self.settings.draws and not stop.is_set():
            with pacer:
                self.advance(pacer.size)

    def saved(self) -> Any:
        step, state, kept = self.reached
        with on_device(self.potential.device):
            return step, tree_to_torch(state), _joined(kept)

    def restore(self, saved: Any) -> None:
        step, leaves, kept = saved
        state = tree_from_torch(leaves, self.reached.state, self.potential.device)
        self.reached = _Reached(step, state, (kept,) if kept else ())


def compile_chain(potential: Potential, settings: Settings, start: Tensor) -> None:
    """Compile once, before several threads would each do so."""
    _Chain(potential, settings, start, 0).advance(0)


class Chains:
    def __init__(
        self, potential: Potential, settings: Settings, starts: list[Tensor], seed: int
    ) -> None:
        self.settings, self.device = settings, starts[0].device
        # Chains that call torch take turns anyway.
        self.threads = len(starts) if potential.reason is None else 1
        self.chains = [
            _Chain(potential, settings, start, derive_seed(seed, index))
            for index, start in enumerate(starts)
        ]

    def run(self, meanwhile: Callable[[], None], progress: bool | None) -> None:
        """To the end, or to the first error, which stops every chain within a second or so."""
        stop, total = threading.Event(), sum(self.settings[:2]) * len(self.chains)
        with (
            one_blas_thread(),
            progress_bar("nuts", total, progress) as bar,
            ThreadPoolExecutor(self.threads) as pool,
        ):
            try:
                running = {pool.submit(chain.run, stop, Pacer()) for chain in self.chains}
                while running:
                    with uninterrupted():  # Or a garbage collector's callback may swallow Ctrl-C.
                        meanwhile()
                        done, running = wait(running, _SECONDS_BETWEEN_LOOKS, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    bar.update(sum(chain.reached.step for chain in self.chains) - bar.n)
            finally:
                stop.set()

    def saved(self) -> list[Any]:
        return [chain.saved() for chain in self.chains]

    def restore(self, saved: list[Any]) -> None:
        for chain, own in zip(self.chains, saved, strict=True):
            chain.restore(own)

    def draws(self) -> tuple[int, Tensor, Tensors] | None:
        """The chains that have draws, as many flat draws of each, and ArviZ's statistics."""
        each = [_joined(chain.reached.kept) for chain in self.chains if chain.reached.kept]
        if not each:
            return None
        count = min(len(own["flat"]) for own in each)
        parts = tuple({name: value[:count] for name, value in own.items()} for own in each)
        stats = {name: torch.from_numpy(value) for name, value in _joined(parts).items()}
        stats["tree_depth"] = stats["n_steps"].log2().long() + 1
        stats["reached_max_treedepth"] = stats["tree_depth"] >= self.settings.max_tree_depth
        return len(each), stats.pop("flat").to(self.device), stats


def _joined(parts: tuple[dict[str, np.ndarray], ...]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([p[name] for p in parts]) for name in parts[0]} if parts else {}
