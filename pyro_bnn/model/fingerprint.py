"""Tell whether two datasets hold the same rows."""

import hashlib
from collections import defaultdict
from dataclasses import replace
from typing import Any

from .data import Data
from .dataset import Dataset


def fingerprint(dataset: Dataset) -> tuple[str, ...]:
    """Equal for the same numbers in the same order, whatever their names, types and batches."""
    axes = dataset.description.rows.input_axes
    digests: dict[str, Any] = defaultdict(hashlib.sha256)
    for index, block in enumerate(dataset.blocks()):
        for name, tensor in block.tensors.items():
            if name in axes or index == 0:
                by_row = tensor.movedim(axes.get(name, 0), 0)
                digests[name].update(by_row.float().numpy(force=True).tobytes())
    return tuple(sorted({digest.hexdigest() for digest in digests.values()}))


def fingerprint_of(block: Data, dataset: Dataset) -> tuple[str, ...]:
    """That of some rows of `dataset`."""
    return fingerprint(replace(dataset, data=block, loader=None))
