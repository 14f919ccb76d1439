"""What a dataset's rows hold: the observed values, and the truth's density."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch

from ..distributions.tools import unwrap
from ..model.blockwise import block_terms
from ..model.dataset import Dataset
from ..model.parameters import Parameters
from ..model.sites import Message, run


def to_numpy(values: Any) -> np.ndarray:
    """A tensor on any device, or anything like an array, in float64."""
    if isinstance(values, torch.Tensor):
        return values.cpu().double().numpy(force=True)
    return np.asarray(values, dtype=float)


def as_rows(values: Any, axis: int, *, classes: bool = False) -> np.ndarray:
    """Values with their rows along `axis` as (row, element), and for `classes` their own axis."""
    array = np.moveaxis(to_numpy(values), axis, 0)
    return array.reshape(len(array), -1, *(array.shape[-1:] if classes else ()))


def observed_axes(dataset: Dataset) -> dict[str, int]:
    """The observed sites that have rows, with the axis of the rows."""
    observed = dataset.description.of_kind("observed")
    return {
        name: axis for name, axis in dataset.description.scored_axes.items() if name in observed
    }


def observed_values(
    dataset: Dataset, parameters: Parameters, names: Collection[str] | None = None
) -> dict[str, np.ndarray]:
    """What the model observes at each site, which need not be `y` as it came; NaN where masked."""
    axes = {n: axis for n, axis in observed_axes(dataset).items() if names is None or n in names}
    for name in set(names or ()) - axes.keys():
        raise ValueError(f"the site {name!r} has no rows")
    parts = defaultdict(list)
    for block in dataset.blocks():
        with parameters.running(0), torch.no_grad():
            sites = run(dataset.model, block)
        for name in axes:
            if not sites[name]["is_observed"]:
                raise ValueError(f"y holds no value for the site {name!r}")
            parts[name].append(_unmasked(sites[name]))
    return {name: np.concatenate(parts[name], axis) for name, axis in axes.items()}


def _unmasked(msg: Message) -> np.ndarray:
    (distribution, mask), value = unwrap(msg["fn"], msg["mask"]), to_numpy(msg["value"])
    if mask is None:
        return value
    mask = mask.reshape(mask.shape + (1,) * len(distribution.event_shape))
    return np.where(to_numpy(mask) == 1, value, np.nan)


def log_joint(dataset: Dataset, parameters: Parameters, draw: Mapping[str, torch.Tensor]) -> float:
    description, total = dataset.description, 0.0
    values = {name: draw[name].to(site.typical) for name, site in description.latents.items()}
    for index, block in enumerate(dataset.blocks(whole=description.obstacle is not None)):
        with parameters.running(0), torch.no_grad():
            sites = run(dataset.model, block, values)
            total += sum(map(float, block_terms(description, sites, index)))
    return total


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
