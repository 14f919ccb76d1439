"""What lets a long run survive: its checkpoint file, and a Ctrl-C that keeps its work."""

import os
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from .. import storage
from ..posterior.base import Posterior
from ..runtime import resolve_seed
from .identity import first_difference

_VERSION = 1
SECONDS_BETWEEN_WRITES = 3.0
_WORK_PER_WRITE = 20
"""A run works at least this many times as long as it writes."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a run. `posterior` holds its work so far, or None if there is none yet.

    `Interrupted.latest` is the same posterior, for a notebook in which nothing caught the error.
    """

    latest: ClassVar[Posterior | None] = None

    def __init__(self, message: str, posterior: Posterior | None = None) -> None:
        if posterior is not None:
            Interrupted.latest = posterior
            message += ". The work so far is this error's posterior, and bnn.Interrupted.latest"
        super().__init__(message)
        self.posterior = posterior


@contextmanager
def interruptible(method: str) -> Iterator[None]:
    """Ctrl-C raises `Interrupted` even while a run is being set up."""
    try:
        yield
    except Interrupted:
        raise
    except KeyboardInterrupt:
        raise Interrupted(f"{method} was interrupted before its first step") from None


class Checkpoint:
    """The file of one run of `method`. Make it before any work: it refuses a bad path or file.

    Take the run's `seed` from it, `claim` it, and then `write` whenever it is `due`. A state is
    any nest of dicts, lists and tuples that holds tensors, NumPy arrays, numbers, text and None.
    """

    def __init__(self, path: storage.PathLike, method: str) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a file, not {path!r}")
        self.path = Path(path).expanduser().absolute()
        self._kind = f"checkpoint of {method}"
        self._identity = self._owner()
        self._next_write = 0.0
        try:
            tempfile.TemporaryFile(dir=self.path.resolve().parent).close()
        except OSError as error:
            message = f"cannot write the checkpoint {self.path}: {error.strerror}"
            raise type(error)(message) from None

    def seed(self, seed: int | None) -> int:
        """The run's seed: for None, that of the saved run if there is one."""
        fresh = resolve_seed(seed)  # Either way, so that the caller's later draws stay the same.
        return self._identity["seed"] if seed is None and self._identity else fresh

    def claim(self, seed: int, identity: Mapping[str, Any]) -> Any:
        """The saved state, with its tensors on the CPU, or None if the run is new.

        `identity` holds JSON values under the names by which another run is refused, in the order
        in which they are compared: the options first, then those of `identify`.
        """
        self._identity = {"seed": seed, **identity}
        if not self.path.exists():
            return None
        tensors, content, _ = storage.read(self.path, self._kind, _VERSION)
        self._require_ours(content["identity"])
        return _unpack(content["state"], tensors)

    @property
    def due(self) -> bool:
        """At once, so that a state that cannot be saved fails early; then every few seconds."""
        return time.monotonic() >= self._next_write

    def write(self, state: Any) -> None:
        """After the first write, a full disk warns and ends no run."""
        started = time.monotonic()
        tensors: dict[str, Tensor] = {}
        content = {"identity": self._identity, "state": _pack(state, tensors, "state")}
        try:
            if (owner := self._owner()) is not None:  # Another run may have taken the path since.
                self._require_ours(owner)
            storage.write(self.path, self._kind, _VERSION, tensors, content)
        except OSError as error:
            if not self._next_write:
                raise
            message = f"the checkpoint {self.path} is out of date, as it cannot be written: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            self._next_write = time.monotonic() + _WORK_PER_WRITE * SECONDS_BETWEEN_WRITES
            return
        now = time.monotonic()
        self._next_write = now + max(SECONDS_BETWEEN_WRITES, _WORK_PER_WRITE * (now - started))

    def _owner(self) -> Any:
        if not self.path.exists():
            return None
        return storage.read_content(self.path, self._kind, _VERSION)["identity"]

    def _require_ours(self, owner: Mapping[str, Any]) -> None:
        if difference := first_difference(owner, self._identity):
            raise ValueError(
                f"{self.path} is the checkpoint of another run: {difference}. To start anew, "
                "delete it or give another path"
            )


def _pack(value: Any, tensors: dict[str, Tensor], where: str) -> Any:
    """JSON that keeps each type, with the arrays moved into `tensors`."""
    if isinstance(value, Tensor | np.ndarray):
        name, is_tensor = str(len(tensors)), isinstance(value, Tensor)
        tensors[name] = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        return {"tensor" if is_tensor else "array": name}
    if isinstance(value, Mapping):
        pairs = [_pack([key, item], tensors, f"{where}[{key!r}]") for key, item in value.items()]
        return {"dict": pairs}
    if isinstance(value, list | tuple):
        items = [_pack(item, tensors, where) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if value is None or isinstance(value, int | float | str | np.generic):
        return value
    raise TypeError(f"a checkpoint cannot hold the {type(value).__name__} in {where}")


def _unpack(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case {"tensor": name}:
            return tensors[name]
        case {"array": name}:
            return tensors[name].numpy()
        case {"dict": pairs}:
            return dict(_unpack(pairs, tensors))
        case {"tuple": items}:
            return tuple(_unpack(items, tensors))
        case list():
            return [_unpack(item, tensors) for item in value]
    return value
