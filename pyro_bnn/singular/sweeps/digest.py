"""A digest of any object that follows the user's code, and is the same in every process.

Pickles will not do: they hold an importable function by its name alone, and a tensor with its
address.
"""

import hashlib
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

PACKAGE = Path(__file__).parents[2]
_LIBRARIES = (str(PACKAGE), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
# What Python notes on a class, which a pickle or an edit elsewhere in the file would change.
_BOOKKEEPING = ("__slotnames__", "__firstlineno__", "__module__")
_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")


def digest_of(*objects: Any) -> str:
    """It covers code, defaults, closures, attributes, and the globals that a user's code names."""
    hashed = hashlib.sha256()
    seen: dict[int, Any] = {}  # It keeps each object alive, so that no other takes its id.
    pending = list(objects)
    while pending:
        item = pending.pop()
        if isinstance(item, bytes):
            hashed.update(len(item).to_bytes(8) + item)
        elif item is None or type(item) in (bool, int, float, complex, str):
            pending.append(repr(item).encode())
        elif isinstance(item, tuple):  # Whether equal tuples are one object varies between runs.
            pending += [*item, len(item)]
        elif id(item) in seen:
            pending.append(seen[id(item)][0])
        else:
            seen[id(item)] = len(seen), item
            pending.append((type(item).__name__, *_parts(item)))
    return hashed.hexdigest()


@cache
def installation() -> str:
    """The digest of our own source, and of the versions of the libraries that do the sums."""
    from importlib.metadata import version

    sources = [path.read_bytes() for path in sorted(PACKAGE.rglob("*.py"))]
    return digest_of(sources, *map(version, ("torch", "pyro-ppl", "jax", "numpyro", "optax")))


def _parts(item: Any) -> Iterator[Any]:
    match item:
        case Tensor():
            flat = torch.empty(item.numel(), dtype=item.dtype, device="cpu")
            flat.copy_(item.detach().to_dense().reshape(-1))
            yield from (str(item.dtype), *item.shape, item.requires_grad)
            yield flat.view(torch.uint8).numpy().tobytes()
        case np.ndarray() | np.generic():
            yield from (str(item.dtype), *item.shape)
            yield item.tolist() if item.dtype == object else item.tobytes()
        case Mapping():
            yield from item.items()
        case list():
            yield from item
        case set() | frozenset():
            yield from sorted(map(digest_of, item))
        case CodeType():
            yield from (item.co_code, item.co_consts, item.co_names)
        case CellType():
            with suppress(ValueError):  # It is empty.
                yield item.cell_contents
        case FunctionType():
            yield from (item.__code__, item.__defaults__, item.__kwdefaults__, item.__closure__)
            if is_users(item.__globals__.get("__file__")):
                yield from _named(item.__globals__, sorted(_names(item.__code__)), [])
        case MethodType():
            yield from (item.__func__, item.__self__)
        case partial():
            yield from (item.func, item.args, item.keywords)
        case property():
            yield item.fget
        case staticmethod() | classmethod():
            yield item.__func__
        case ModuleType():
            yield item.__name__
        case type():
            yield item.__qualname__
            module = sys.modules.get(item.__module__)
            if item.__module__ != "builtins" and is_users(getattr(module, "__file__", None)):
                yield item.__bases__
                yield from (pair for pair in vars(item).items() if pair[0] not in _BOOKKEEPING)
        case _:
            yield type(item)
            yield vars(item) if hasattr(item, "__dict__") else _ADDRESS.sub("", repr(item))


def is_users(file: str | None) -> bool:
    """Whether code from `file` is no installed library's."""
    return file is None or not file.startswith(_LIBRARIES)


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _named(space: Mapping[str, Any], names: list[str], modules: list[ModuleType]) -> Iterator[Any]:
    """What `names` stand for in a namespace, and in each of the user's modules among those."""
    for name in names:
        if name in space:
            value = space[name]
            yield name, value
            file = getattr(value, "__file__", "") if isinstance(value, ModuleType) else ""
            if file != "" and is_users(file) and value not in modules:
                yield from _named(vars(value), names, [*modules, value])
