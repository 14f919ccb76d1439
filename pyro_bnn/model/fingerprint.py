"""Tell whether two datasets hold the same rows."""

import hashlib
from collections import defaultdict
from typing import Any

from .dataset import Dataset


def fingerprint(dataset: Dataset) -> frozenset[bytes]:
    """Equal for the same numbers in the same order, whatever their names, types and batches."""
    axes = dataset.description.rows.input_axes
    digests: dict[str, Any] = defaultdict(hashlib.sha256)
    for index, block in enumerate(dataset.blocks()):
        for name, tensor in block.tensors.items():
            if name in axes or index == 0:
                by_row = tensor.movedim(axes.get(name, 0), 0)
                digests[name].update(by_row.float().numpy(force=True).tobytes())
    return frozenset(digest.digest() for digest in digests.values())
