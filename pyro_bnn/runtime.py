"""Seeds, progress bars, interruptions, and the isolation that every run of Pyro code needs."""

import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from typing import Any

import numpy as np
import pyro
import torch
from tqdm.auto import tqdm

# Pyro's handler stack and parameter store, and torch's generator, belong to the whole process.
PYRO_LOCK = threading.RLock()
_STOP: ContextVar[threading.Event | None] = ContextVar("stop", default=None)


def resolve_seed(seed: int | None) -> int:
    """Return `seed`, or for None a fresh one from torch's generator."""
    if seed is None:
        with PYRO_LOCK:
            return int(torch.randint(2**31, (), device="cpu"))
    return require_count("seed", seed, minimum=0)


def derive_seed(seed: int, *path: int) -> int:
    """The seed of an independent stream, the same in every process."""
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1)[0])


def require_count(name: str, value: Any, *, minimum: int = 1) -> int:
    """Return `value` as an int, or refuse it under the option's `name`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def require_positive(name: str, value: Any) -> None:
    """Refuse a number or tensor unless all of it is finite and above zero."""
    tensor = torch.as_tensor(value)
    if not bool((tensor.isfinite() & (tensor > 0)).all()):
        raise ValueError(f"{name} must be positive and finite, not {value!r}")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's generators, and put them back afterwards."""
    with PYRO_LOCK:
        generators = [torch.default_generator, *torch.cuda.default_generators]
        states = [generator.get_state() for generator in generators]
        try:
            for generator in generators:
                generator.manual_seed(seed)
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


@contextmanager
def isolated(seed: int) -> Iterator[None]:
    """Run Pyro code alone: seeded, unvalidated, and unseen by the caller's handlers."""
    with (
        seeded(seed),
        pyro.validation_enabled(False),
        pyro.settings.context(module_local_params=False),
        pyro.poutine.block(),
    ):
        # Without gradients, a transformer's fast path computes another function of padded inputs.
        fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)


def progress_bar(label: str, total: int | None, progress: bool | None) -> tqdm:
    """A bar on standard error; for `progress=None`, only where that is a terminal or notebook."""
    disable = None if progress is None else not progress
    return tqdm(desc=label, total=total, disable=disable, leave=False, dynamic_ncols=True)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C until the block ends, so that it leaves a whole state. A second one cuts in.

    Only the main thread is ever interrupted, and a program's own handler is left in charge.
    """
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    pressed = []

    def note(*_: Any) -> None:
        pressed.append(True)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if pressed:
            raise KeyboardInterrupt


@contextmanager
def stopped_by(event: threading.Event) -> Iterator[None]:
    """Once `event` is set, the work of this block raises `CancelledError` at its next pause."""
    token = _STOP.set(event)
    try:
        yield
    finally:
        _STOP.reset(token)


def require_not_stopped() -> None:
    _require_unset(_STOP.get())


def _require_unset(event: threading.Event | None) -> None:
    if event is not None and event.is_set():
        raise CancelledError


class Pacer:
    """Sizes calls into compiled code, which cannot be interrupted, to a fraction of a second.

    On any thread, it obeys the `stopped_by` in which it was made.
    """

    def __init__(self) -> None:
        self.size = 1
        self._stop = _STOP.get()

    def __enter__(self) -> None:
        _require_unset(self._stop)
        self._started = time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        seconds = time.perf_counter() - self._started
        if seconds < 0.1:
            self.size = min(self.size * 4, 4096)
        elif seconds > 0.8:
            self.size = max(self.size // 2, 1)
