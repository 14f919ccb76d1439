"""Keep compiled programs on disk, for later processes."""

import hashlib
import os
import warnings
from pathlib import Path

import jax
import torch
from filelock import FileLock

MAX_BYTES = 2**27


def cache_compilations(folder: str | os.PathLike[str] | None = None) -> Path | None:
    """Let this process reuse what earlier ones compiled. Call it before the first fit.

    It turns on JAX's persistent cache for the whole process, unless you have done so already.
    The least recently used programs make way once the cache holds 128 MB.

    Args:
        folder: By default `pyro-bnn` in `$XDG_CACHE_HOME`, or in `~/.cache`.

    Returns:
        The cache's folder, or None if it cannot be written or other users could write to it. Fits
        then compile as usual.
    """
    if chosen := jax.config.values["jax_compilation_cache_dir"]:
        return Path(chosen)
    try:
        if folder is None:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pyro-bnn"
        # JAX's keys cover its version and options. One home may also serve several kinds of CPU.
        cpu = hashlib.sha256(repr(sorted(torch.cpu.get_capabilities().items())).encode())
        path = Path(folder).expanduser().absolute() / f"compiled-{cpu.hexdigest()[:12]}"
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.mkdir(0o700, exist_ok=True)
        if not _is_private(path):
            return None
        _remove_unfinished(path)
    except (OSError, RuntimeError):  # The latter is for a user without a home.
        return None
    jax.config.update("jax_compilation_cache_dir", str(path))
    jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)  # This also makes JAX lock it.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
    # JAX then compiles as usual, so there is nothing for the user to do.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    return path


def _is_private(path: Path) -> bool:
    """The cache holds machine code, which runs as whoever reads it."""
    status = path.stat()
    return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def _remove_unfinished(path: Path) -> None:
    """JAX writes a program in place, and then its time of use. If it is killed in between, the
    program is never replaced, and no other is ever added."""
    with FileLock(path / ".lockfile", timeout=10):
        for program in path.glob("*-cache"):
            if not program.with_name(program.name.removesuffix("cache") + "atime").exists():
                program.unlink()
