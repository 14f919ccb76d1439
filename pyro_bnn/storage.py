"""Tensors and JSON in one safetensors file, which is replaced whole or not at all."""

import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .version import __version__

PathLike = str | os.PathLike[str]
_PREFIX = "pyro-bnn "


def write(
    path: PathLike, kind: str, version: int, tensors: Mapping[str, Tensor], content: Any
) -> None:
    """Write a file of this `kind`. If that fails or is killed, `path` stays as it was."""
    text = json.dumps(content, default=_number)
    plain = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    # A product rounds differently once a factor is transposed in memory, so that is kept too.
    orders = {name: t.dim_order() for name, t in tensors.items() if not t.is_contiguous()}
    metadata = {
        "format": _PREFIX + kind,
        "version": str(version),
        "written_by": f"pyro-bnn {__version__}, torch {torch.__version__}, Pyro {pyro.__version__}",
        "content": text,
        "axis_orders": json.dumps(orders),
        "crc32": _checksum(text, plain),
    }
    replace_file(Path(path).resolve(), safetensors.torch.save(plain, metadata))


def read(path: PathLike, kind: str, version: int) -> tuple[dict[str, Tensor], Any, int]:
    """The tensors on the CPU, the content, and the file's version, which is at most `version`."""
    with _opened(path, kind, version) as (file, metadata):
        names = file.keys()
        tensors = {name: file.get_tensor(name).clone() for name in names}
    if _checksum(metadata["content"], tensors) != metadata["crc32"]:
        raise ValueError(f"{path} is damaged: it does not match its checksum")
    for name, order in json.loads(metadata["axis_orders"]).items():
        stored = tensors[name]
        tensors[name] = torch.empty_permuted(stored.shape, order, dtype=stored.dtype).copy_(stored)
    return tensors, json.loads(metadata["content"]), int(metadata["version"])


def read_content(path: PathLike, kind: str, version: int) -> Any:
    """The content alone. No tensor is read, so the checksum is not tested."""
    with _opened(path, kind, version) as (_, metadata):
        return json.loads(metadata["content"])


@contextmanager
def _opened(path: PathLike, kind: str, version: int) -> Iterator[tuple[Any, dict[str, str]]]:
    with open(path, "rb") as raw:  # Its errors name the path, and say what is wrong with it.
        start = raw.read(25)
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            found = metadata.get("format", "")
            if not found.startswith(_PREFIX):
                raise ValueError(f"{path} holds tensors, but it is no {kind} that pyro-bnn saved")
            if found != _PREFIX + kind:
                raise ValueError(f"{path} is a {found}, not a {kind}")
            if int(metadata["version"]) > version:
                raise ValueError(
                    f"{path} has format version {metadata['version']}, and this release reads up "
                    f"to {version}: upgrade pyro-bnn"
                )
            yield file, metadata
    except SafetensorError as error:
        if b'{"__metadata__":{'.startswith(start[8:]):
            raise ValueError(f"{path} is truncated or damaged ({error})") from None
        raise ValueError(
            f"{path} is no {kind} that pyro-bnn saved: it is not safetensors"
        ) from None


def replace_file(path: Path, data: bytes) -> None:
    """Whatever happens, `path` holds either all of `data` or what it held before."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path.name}: there is no folder {path.parent}")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(temporary, "xb") as file:
            with suppress(OSError):
                shutil.copymode(path, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    with suppress(OSError):  # Not every system can sync a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            flat = tensors[name].as_strided((tensors[name].numel(),), (1,))
            total = zlib.crc32(flat.view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def _number(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a {type(value).__name__} cannot be saved as JSON")
