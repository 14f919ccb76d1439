"""A model with its dropout turned on, and its masks made from one more latent site."""

import copy
import difflib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ...distributions.tools import typical_value
from ...model.bnn import BNN
from ...model.data import Data, as_called
from ...model.describing import describe
from ...model.sites import Message, Sites
from ...model.snapshot import without_handlers
from ...runtime import seeded
from .calls import OwnDropout
from .insertion import LAYERS, InsertedDropout, matches
from .masks import (
    KEY_SIZE,
    Layout,
    Masks,
    SharedMasks,
    find_layouts,
    independent_masks,
    no_masks,
)
from .network import Setting, find_setting

KEY = "dropout_key"

_INDEPENDENT = ContextVar("independent", default=False)


@contextmanager
def independent_rows() -> Iterator[None]:
    """Give each row masks of its own, which keeps the expected log likelihood."""
    token = _INDEPENDENT.set(True)
    try:
        yield
    finally:
        _INDEPENDENT.reset(token)


def sample_key(like: Tensor) -> Tensor:
    uniform = dist.Uniform(like.new_zeros(KEY_SIZE), like.new_ones(KEY_SIZE)).to_event(1)
    key = pyro.sample(KEY, uniform, infer={"is_key": True})
    if key.dim() > 1:
        raise ValueError(
            "Dropout takes one draw at a time: turn off Pyro's vectorize_particles or parallel"
        )
    return key


class Dropped:
    """`model` with its own dropout, or with dropout at `rates` before its trainable layers.

    A hidden tensor may hold its rows along any axis, so small runs of the model find them, once
    for each shape of a row.
    """

    def __init__(self, model: Callable[..., Any], rates: Mapping[str, float] | None) -> None:
        self.__wrapped__, self.rates = model, rates
        inner = without_handlers(model)
        self.lifted = inner if isinstance(inner, BNN) else None
        self._setting = None if self.lifted and rates is None else Setting(None, True)
        self._axes: dict[tuple[str, int], int | None] = {}
        self._single_rows: set[Any] = set()
        self._layouts: dict[Any, list[Layout]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Dropped":
        model = copy.deepcopy(self.__wrapped__, memo)
        return self if model is self.__wrapped__ else Dropped(model, self.rates)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        data = as_called(args, kwargs)
        key = sample_key(self._like(data))
        setting = self._setting or self._find_setting(data)
        masks = independent_masks if _INDEPENDENT.get() else self._shared(key, data, setting)
        if self.rates is None:  # Dropout in place must not reach the data.
            data = data.with_tensors(
                [t.clone() if t.is_floating_point() else t for t in data.tensors.values()]
            )
        mode = self._mode(masks, data, setting.force)
        with self._running(setting.network, mode):
            result = data.call(self.__wrapped__)
        _require_dropout(mode)
        return result

    def _like(self, data: Data) -> Tensor:
        if self.lifted is not None:
            return torch.zeros((), dtype=self.lifted.dtype, device=self.lifted.device)
        tensors = [*data.tensors.values(), torch.zeros(())]
        dtype = next(tensor.dtype for tensor in tensors if tensor.is_floating_point())
        return torch.zeros((), dtype=dtype, device=tensors[0].device)

    def _mode(self, masks: Masks, data: Data, force: bool) -> OwnDropout:
        if self.rates is None:
            return OwnDropout(masks, force=force)
        return InsertedDropout(masks, self.rates, data.tensors.values())

    @contextmanager
    def _running(self, network: nn.Module | None, mode: OwnDropout) -> Iterator[None]:
        with ExitStack() as stack:
            if self.lifted is not None and network is not None:
                stack.enter_context(self.lifted.using(network))
            with _Trainables(mode), mode:
                yield

    def _probe(self, data: Data, network: nn.Module | None, mode: OwnDropout) -> None:
        with _aside(), Sites(_start), self._running(network, mode):
            data.call(self.__wrapped__)

    def _find_setting(self, data: Data) -> Setting:
        assert self.lifted is not None
        few = data.take(self._row_axes(data), torch.zeros(2, dtype=torch.long))
        self._setting = find_setting(self.lifted, lambda net, mode: self._probe(few, net, mode))
        return self._setting

    def _shared(self, key: Tensor, data: Data, setting: Setting) -> SharedMasks:
        axes, tensors = self._row_axes(data), data.tensors
        rows = next((tensors[name].shape[axis] for name, axis in axes.items()), 1)
        if rows == 1:
            return SharedMasks(key, 1, None)
        shapes = tuple(
            (name, *(size for axis, size in enumerate(tensor.shape) if axis != axes.get(name)))
            for name, tensor in tensors.items()
        )

        def on_rows(chosen: list[int], masks: Masks) -> None:
            part = data.take(axes, torch.tensor(chosen) % rows)
            self._probe(part, setting.network, self._mode(masks, part, setting.force))

        if shapes not in self._layouts:
            self._layouts[shapes] = find_layouts(on_rows)
        return SharedMasks(key, rows, self._layouts[shapes])

    def _row_axes(self, data: Data) -> dict[str, int]:
        """The inputs that have rows; none, where the model treats its input as one whole."""
        kinds = [(name, tensor.dim()) for name, tensor in data.tensors.items()]
        shapes = tuple((name, tensor.shape) for name, tensor in data.tensors.items())
        if shapes in self._single_rows:
            return {}
        if not all(kind in self._axes for kind in kinds):

            def at_rest(*args: Any, **kwargs: Any) -> Any:
                with self._running(None, OwnDropout(no_masks, force=False)):
                    return self.__wrapped__(*args, **kwargs)

            at_rest.__wrapped__ = self.__wrapped__  # type: ignore[attr-defined]
            with _aside():
                rows = describe(at_rest, data, given=()).rows
            if rows.count == 1:  # One row shows nothing about several.
                self._single_rows.add(shapes)
                return {}
            self._axes = {kind: rows.input_axes.get(kind[0]) for kind in kinds} | self._axes
        return {kind[0]: axis for kind in kinds if (axis := self._axes[kind]) is not None}


def _start(msg: Message) -> Tensor | None:
    return msg["infer"]["start"] if "start" in msg["infer"] else typical_value(msg["fn"])


@contextmanager
def _aside() -> Iterator[None]:
    """A run that leaves no mark on the generator, and shows its caller nothing but parameters."""
    with (
        seeded(0),
        torch.no_grad(),
        pyro.validation_enabled(False),
        pyro.poutine.block(hide_fn=lambda msg: msg["type"] != "param"),
    ):
        yield


def _require_dropout(mode: OwnDropout) -> None:
    if not isinstance(mode, InsertedDropout):
        if not mode.applied:
            raise ValueError(
                "the model has no dropout, so every draw would be the same. Pass p= to insert it "
                "before each trainable layer, as in Dropout(model, p=0.1)"
            )
        return
    for key in mode.rates if mode.met else ():
        if not any(matches(key, name) for name in mode.met):
            nearest = difflib.get_close_matches(key, mode.met, cutoff=0)
            raise ValueError(f"p's key {key!r} matches no layer's tensor; nearest are {nearest}")
    if not mode.applied:
        raise ValueError(
            "p= found no layer to put dropout before: a layer is a matrix product, a convolution "
            "or a recurrent step of a trainable tensor with the model's inputs"
        )


class Unmasked(Tensor):
    """Weights that the guide hands to stock Pyro. They refuse to run in a model without masks."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in LAYERS and pyro.poutine.runtime.am_i_wrapped():
            raise ValueError(
                "this model would run without the guide's dropout. Under stock Pyro, pass "
                "guide.model in its place, as in Predictive(guide.model, guide=guide)"
            )
        return super().__torch_function__(func, types, args, kwargs)


class _Trainables(pyro.poutine.messenger.Messenger):
    """Admits the guide's weights, and tells the mode which tensors are trainable."""

    def __init__(self, mode: OwnDropout) -> None:
        super().__init__()
        self.mode = mode

    def _pyro_post_sample(self, msg: Message) -> None:
        if isinstance(msg["value"], Unmasked):
            msg["value"] = msg["value"].as_subclass(Tensor)
        # Predictive conditions on its draws, so being observed does not tell a weight from data.
        self._note(msg)

    def _pyro_post_param(self, msg: Message) -> None:
        self._note(msg)

    def _note(self, msg: Message) -> None:
        value = msg["value"]
        if not (isinstance(self.mode, InsertedDropout) and isinstance(value, Tensor)):
            return
        frozen = isinstance(value, nn.Parameter) and not value.requires_grad
        given = msg["type"] == "sample" and self.mode.is_data(value) and msg["is_observed"]
        if value.is_floating_point() and not (frozen or given):
            self.mode.note_trainable(msg["name"], value)
