"""Run batches here, or on any `concurrent.futures.Executor`."""

import os
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from ...runtime import PYRO_LOCK, stopped_by
from .cells import Batch, Cell
from .digest import is_users

_IMPORTED_IN = os.getpid()
_RUN_PICKLED = """
import pathlib, pickle, sys
pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(pickle.load(sys.stdin.buffer)()))
"""


def run_batches(
    batches: Sequence[Batch], executor: Executor | None
) -> Generator[tuple[int, list[Cell]], None, None]:
    """Each batch's position and cells, as it ends. An error waits for those under way.

    Ctrl-C does not: it stops the batches that run on this process's threads.
    """
    with _without_verdicts():
        if executor is None:
            yield from enumerate(batch.run() for batch in batches)
            return
        stop, futures, errors = threading.Event(), {}, []
        try:
            for index, batch in enumerate(batches):
                futures[executor.submit(_Task(batch, stop))] = index
            for future in as_completed(futures):
                if future.exception() is None:
                    yield futures[future], future.result()
                else:
                    errors.append(future.exception())
        finally:
            for future in futures:
                future.cancel()
            stop.set()
        if errors:
            raise errors[0]  # type: ignore[misc]


@contextmanager
def _without_verdicts() -> Iterator[None]:
    """The table holds them."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*NOT CONVERGED")
        yield


class _Task:
    """A thread calls it as it is. For another process it travels with its closures and lambdas."""

    def __init__(self, batch: Batch, stop: threading.Event | None = None) -> None:
        self.batch, self.stop = batch, stop or threading.Event()

    def __call__(self) -> list[Cell]:
        with stopped_by(self.stop):
            return self.batch.run()

    def __reduce__(self) -> Any:
        with PYRO_LOCK, _users_code_by_value():
            return _Travelled, (cloudpickle.dumps((self.batch, torch.get_default_dtype())),)


@contextmanager
def _users_code_by_value() -> Iterator[None]:
    """A worker that imported the user's module before an edit would otherwise run the old code."""
    registered = cloudpickle.list_registry_pickle_by_value()
    files = {name: getattr(m, "__dict__", {}).get("__file__") for name, m in [*sys.modules.items()]}
    with ExitStack() as stack:
        for name, file in files.items():
            module = sys.modules[name]
            is_source = isinstance(file, str) and Path(file).is_absolute() and is_users(file)
            if is_source and name == module.__name__ and name not in registered:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


class _Travelled:
    def __init__(self, payload: bytes) -> None:
        self.payload = payload

    def __call__(self) -> list[Cell]:
        if os.getpid() != _IMPORTED_IN:
            return self._in_a_new_process()
        batch, dtype = cloudpickle.loads(self.payload)
        torch.set_default_dtype(dtype)
        with _without_verdicts():
            return batch.run()

    def _in_a_new_process(self) -> list[Cell]:
        """A forked worker lacks the threads of JAX and torch, and would wait on them for ever."""
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "cells"
            command = [sys.executable, "-c", _RUN_PICKLED, str(path)]
            subprocess.run(command, input=cloudpickle.dumps(self), env=env, check=True)
            return cloudpickle.loads(path.read_bytes())
