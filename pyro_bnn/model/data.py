"""A model's arguments: bound by name, copied, and cut into rows."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

from ..runtime import isolated
from .bnn import BNN
from .snapshot import without_handlers


@dataclass(frozen=True)
class Data:
    """Everything that one call of a model takes."""

    signature: inspect.Signature
    arguments: dict[str, Any]
    targets: tuple[str, ...] = ()
    """The keywords that came as `y`."""
    arity: int = 1
    """How many inputs came as `x`."""
    columns: tuple[tuple[Any, ...], ...] = ()
    """The column names of each data frame in `x`."""

    def call(self, program: Callable[..., Any]) -> Any:
        bound = inspect.BoundArguments(self.signature, self.arguments)
        return program(*bound.args, **bound.kwargs)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors among the arguments, under names such as `x` and `x['mask']`."""
        return {
            name + pytree.keystr(path): leaf
            for name, argument in self.arguments.items()
            for path, leaf in pytree.tree_flatten_with_path(argument)[0]
            if isinstance(leaf, Tensor)
        }

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Data":
        remaining = iter(tensors)
        arguments = pytree.tree_map_only(Tensor, lambda _: next(remaining), self.arguments)
        return replace(self, arguments=arguments)

    def take(self, axes: Mapping[str, int], rows: Tensor) -> "Data":
        """Cut `rows` from each tensor named in `axes`."""
        return self.with_tensors(
            [
                tensor.index_select(axes[name], rows.to(tensor.device)) if name in axes else tensor
                for name, tensor in self.tensors.items()
            ]
        )

    def without_targets(self) -> "Data":
        return replace(self, arguments=_blank(self.signature, self.arguments, self.targets))

    def faults(self) -> list[str]:
        """Where the data are not finite."""
        return [
            f"{name} holds {tensor[tuple(place)].item()} at {place}"
            for name, tensor in self.tensors.items()
            for place in (~tensor.isfinite()).nonzero()[:1].tolist()
        ]


def as_called(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Data:
    """The arguments that stock Pyro passed to a guide."""
    signature = inspect.signature(lambda *args, **kwargs: None)
    return Data(signature, {"args": tuple(args), "kwargs": dict(kwargs)})


def bind(model: Callable[..., Any], x: Any, y: Any, *, hidden: Sequence[str] = ()) -> Data:
    """Copy `x` and `y` into the model's arguments. The keywords `hidden` are emptied in `x`."""
    plain = _plain(x)
    arity = len(plain) if isinstance(plain, tuple | dict) else 1
    return replace(_bind(model, plain, _plain(y), hidden), arity=arity, columns=column_names(x))


def column_names(x: Any) -> tuple[tuple[Any, ...], ...]:
    return tuple(tuple(leaf.columns) for leaf in pytree.tree_leaves(x) if hasattr(leaf, "columns"))


def _bind(model: Callable[..., Any], x: Any, y: Any, hidden: Sequence[str]) -> Data:
    inner = without_handlers(model)
    signature = inspect.signature(inner.forward if isinstance(inner, nn.Module) else inner)
    if isinstance(inner, BNN):
        if isinstance(x, dict) and "y" in x:
            y = x["y"] if y is None and "y" not in hidden else y
            x = {key: value for key, value in x.items() if key != "y"}
        inner.require_accepts(x)
        if inner.takes_floats and isinstance(x, np.ndarray) and x.dtype.kind in "biu":
            x = x.astype(float)
        x = (x,)
    data = _assign(signature, x, y, hidden)
    if isinstance(inner, BNN):
        return _convert(data, inner.dtype, inner.device, tensors_too=True)
    given = [leaf for leaf in pytree.tree_leaves(data.arguments) if isinstance(leaf, Tensor)]
    device = given[0].device if given else torch.get_default_device()
    dtype = next((t.dtype for t in given if t.is_floating_point()), torch.get_default_dtype())
    converted = _convert(data, dtype, device)
    if any(isinstance(leaf, np.ndarray) for leaf in pytree.tree_leaves(data.arguments)):
        first = first_value(model, converted)
        if first is not None:
            return _convert(data, first.dtype, first.device)
    return converted


def copy_inputs(x: Any) -> Any:
    """`x` in a form that later changes by the user cannot reach."""

    def own(leaf: Any) -> Any:
        return leaf.detach().clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf)

    return x if isinstance(x, DataLoader) else pytree.tree_map(own, x)


def _plain(value: Any) -> Any:
    """Arrays, dicts and tuples in place of look-alikes, such as frames or lists of numbers."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list) and value:
        leaves = pytree.tree_leaves(value)
        if all(isinstance(leaf, int | float) for leaf in leaves):
            return np.asarray(value)
    if type(value) in (list, tuple):
        return tuple(map(_plain, value))
    if hasattr(value, "__array__") and not isinstance(value, Tensor | np.generic):
        array = np.asarray(value)
        if array.dtype == object and hasattr(value, "to_numpy"):  # Columns of mixed types.
            return value.to_numpy(dtype=float, na_value=np.nan)
        return array
    return value


def _assign(signature: inspect.Signature, x: Any, y: Any, hidden: Sequence[str]) -> Data:
    kwargs = x if isinstance(x, dict) else {}
    args = () if x is None or isinstance(x, dict) else x if isinstance(x, tuple) else (x,)
    try:
        inputs = _blank(signature, signature.bind_partial(*args, **kwargs).arguments, hidden)
        free = [
            parameter
            for name, parameter in signature.parameters.items()
            if parameter.kind is parameter.VAR_POSITIONAL
            or (inputs.get(name) is None and parameter.kind is not parameter.VAR_KEYWORD)
        ]
        if y is None or isinstance(y, dict):
            targets = y or {}
        elif not free:
            raise TypeError("no argument is left for y")
        elif free[0].kind is free[0].VAR_POSITIONAL:
            targets = {free[0].name: (*inputs.get(free[0].name, ()), y)}
            return Data(signature, inputs | targets)
        else:
            targets = {free[0].name: y}
    except TypeError as error:
        raise TypeError(f"x and y do not fit the model's arguments {signature}: {error}") from None
    arguments = dict(inputs)
    for name, value in targets.items():
        _put(signature, arguments, name, value)
    for parameter in free:
        if parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
            arguments.setdefault(parameter.name, None)
    ordered = {name: arguments[name] for name in signature.parameters if name in arguments}
    return Data(signature, ordered, tuple(targets))


def _put(signature: inspect.Signature, arguments: dict[str, Any], name: str, value: Any) -> None:
    if name in signature.parameters:
        arguments[name] = value
        return
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments[parameter.name] = {**arguments.get(parameter.name, {}), name: value}
            return
    raise TypeError(f"y has the key {name!r}, but the model's arguments are {signature}")


def _blank(
    signature: inspect.Signature, arguments: Mapping[str, Any], names: Sequence[str]
) -> dict[str, Any]:
    result = dict(arguments)
    for name in names:
        _put(signature, result, name, None)
    return result


def _convert(
    data: Data, dtype: torch.dtype, device: torch.device, *, tensors_too: bool = False
) -> Data:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            if leaf.dtype.kind not in "biuf":
                raise TypeError(f"the data must be numbers, but an array holds {leaf.dtype}")
            leaf = torch.from_numpy(np.array(leaf, order="C"))
        elif not isinstance(leaf, Tensor):
            return leaf
        elif not tensors_too:
            return leaf.clone()
        return leaf.to(device, dtype if leaf.is_floating_point() else leaf.dtype, copy=True)

    return replace(data, arguments=pytree.tree_map(convert, data.arguments))


class _Found(Exception):
    pass


class _StopAtFirstValue(pyro.poutine.messenger.Messenger):
    def _postprocess_message(self, msg: dict[str, Any]) -> None:
        value = msg["value"]
        own = not (msg["is_observed"] or (msg["infer"] or {}).get("is_key"))  # A key follows x.
        if isinstance(value, Tensor) and value.is_floating_point() and own:
            raise _Found(value)


def first_value(model: Callable[..., Any], data: Data) -> Tensor | None:
    """A plain model's type and device are those of the first number that it draws."""
    try:
        with isolated(0), pyro.get_param_store().scope(), _StopAtFirstValue():
            data.call(model)
    except _Found as found:
        return found.args[0]
    return None
