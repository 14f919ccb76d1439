"""What a dataset's rows hold: the observed values, a fingerprint, and the truth's density."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ..model.dataset import Dataset
from ..model.parameters import Parameters
from ..model.sites import is_deterministic, run, total_log_prob


def to_numpy(values: Any) -> np.ndarray:
    """A tensor on any device, or anything like an array, in float64."""
    if isinstance(values, torch.Tensor):
        return values.cpu().double().numpy(force=True)
    return np.asarray(values, dtype=float)


def observed_axes(dataset: Dataset) -> dict[str, int]:
    """The observed sites that have rows, with the axis of the rows."""
    observed = dataset.description.of_kind("observed")
    return {
        name: axis for name, axis in dataset.description.scored_axes.items() if name in observed
    }


def observed_values(dataset: Dataset, parameters: Parameters) -> dict[str, np.ndarray]:
    """The value that the model gives each observed site, which need not be `y` as it came."""
    axes = observed_axes(dataset)
    parts = defaultdict(list)
    for block in dataset.blocks():
        with parameters.running(0), torch.no_grad():
            sites = run(dataset.model, block)
        for name in axes:
            if not sites[name]["is_observed"]:
                raise ValueError(f"y holds no value for the site {name!r}")
            parts[name].append(to_numpy(sites[name]["value"]))
    return {name: np.concatenate(parts[name], axis) for name, axis in axes.items()}


def log_joint(dataset: Dataset, parameters: Parameters, draw: Mapping[str, torch.Tensor]) -> float:
    description, total = dataset.description, 0.0
    values = {name: draw[name].to(site.typical) for name, site in description.latents.items()}
    for index, block in enumerate(dataset.blocks(whole=description.obstacle is not None)):
        with parameters.running(0), torch.no_grad():
            for name, msg in run(dataset.model, block, values).items():
                if not is_deterministic(msg) and (index == 0 or name in description.rows.site_axes):
                    total += float(total_log_prob(msg))
    return total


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


def over_blocks(
    function: Callable[[Any, Any], Any], dataset: Dataset, *, keywords: bool
) -> np.ndarray:
    """`function(x, y)` for every row. Several inputs come as a tuple, or as `keywords`."""
    parts = []
    for block in dataset.blocks():
        x = {name: value for name, value in block.arguments.items() if name not in block.targets}
        y = {name: block.arguments[name] for name in block.targets}
        inputs = next(iter(x.values())) if len(x) == 1 else tuple(x.values())
        if keywords and not isinstance(inputs, dict):
            inputs = x
        parts.append(to_numpy(function(inputs, next(iter(y.values())) if len(y) == 1 else y)))
    return np.concatenate([np.atleast_1d(part) for part in parts])
