"""Variances that a model's inputs carry."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..model.data import Data
from ..model.dataset import Dataset


def float_inputs(data: Data) -> dict[str, Tensor]:
    """The inputs that can be uncertain."""
    inputs = data.without_targets().tensors
    return {name: tensor for name, tensor in inputs.items() if tensor.is_floating_point()}


def input_named(data: Data, key: Any) -> str:
    """The model's name for a keyword or a position of the user's `x`."""
    names = list(data.without_targets().tensors)
    if isinstance(key, int):
        found = names[key : key + 1]
    else:
        found = [name for name in names if name == key or name.endswith(f"[{key!r}]")]
    if not found or found[0] not in float_inputs(data):
        raise ValueError(
            f"x has no floating-point input {key!r}; those it has are {list(float_inputs(data))}"
        )
    return found[0]


@dataclass(frozen=True)
class InputNoise:
    """Independent Gaussian errors, by the name of the input."""

    variances: dict[str, Tensor]

    @classmethod
    def of(cls, given: Any, dataset: Dataset) -> "InputNoise":
        """From one variance for the only float input, or a tuple or dict like `x`."""
        data, floats = dataset.data, float_inputs(dataset.data)
        if given is None:
            return cls({})
        if isinstance(given, tuple | list) and len(data.without_targets().tensors) > 1:
            given = dict(enumerate(given))
        if isinstance(given, Mapping):
            named = {input_named(data, key): v for key, v in given.items() if v is not None}
        elif len(floats) == 1:
            named = dict.fromkeys(floats, given)
        else:
            raise ValueError(
                f"x has the floating-point inputs {list(floats)}, so x_variance must be a tuple or "
                "dict like x"
                if floats
                else "x has no floating-point input for x_variance"
            )
        variances = {}
        for name, value in named.items():
            value = value.detach() if isinstance(value, Tensor) else torch.tensor(np.asarray(value))
            shape, axis = list(floats[name].shape), dataset.description.rows.input_axes.get(name)
            if axis is not None:
                shape[axis] = dataset.description.rows.count
            if not bool((value.isfinite() & (value >= 0)).all()):
                raise ValueError("x_variance must be finite and not negative")
            try:
                variances[name] = value.to(floats[name], copy=True).expand(shape)
            except RuntimeError:
                raise ValueError(
                    f"x_variance has shape {tuple(value.shape)}, but the input {name} has shape "
                    f"{tuple(shape)}"
                ) from None
        return cls(variances)

    def beside(
        self, dataset: Dataset, blocks: Iterator[Data]
    ) -> Iterator[tuple[Data, "InputNoise"]]:
        """Each block of rows, which come in order, with its own variances."""
        axes, start = dataset.description.rows.input_axes, 0
        for block in blocks:
            count = dataset.description.count_rows(block) if self.variances else 0
            own = {
                name: variance.narrow(axes[name], start, count) if name in axes else variance
                for name, variance in self.variances.items()
            }
            yield block, InputNoise(own)
            start += count

    def perturbed(self, data: Data) -> Data:
        if not self.variances:
            return data
        tensors = data.tensors
        for name, variance in self.variances.items():
            noise = torch.randn(variance.shape, dtype=variance.dtype, device=variance.device)
            tensors[name] = tensors[name] + variance.sqrt() * noise
        return data.with_tensors(list(tensors.values()))
