"""A lifted network under many draws of its weights, on a CPU.

`vmap` makes each activation once for all draws, and so leaves the cache. Here the Pyro program is
still mapped, but the network inside it takes its draws a few at a time, or goes to XLA. Only shapes
decide which, so a seeded call always gives the same result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import pyro
import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from ..compile import CompileError
from ..model.bnn import BNN
from ..model.describing import Shapes
from ..model.description import Description
from ..runtime import isolated
from .vectorise import map_plainly

_CACHED_ELEMENTS = 2**18
"""The activations that stay in a core's cache."""
# Work is counted in rough nanoseconds of torch's. XLA takes half of that or less, and a few tenths
# of a second to compile a network, once in a process.
_COMPILED_WORK = 10**7
_CALL_WORK = 5 * 10**7
_CHECKED_ROWS, _TOLERANCE = 5, 1e-4


@dataclass
class _Known:
    """What one run has shown of a network, for rows of one shape."""

    row: torch.Size
    output: Tensor
    """For one row."""
    row_cost: int
    """The elements that one row adds to the likelihood's largest tensor."""
    programs: dict[int, Any] = field(default_factory=dict)
    """By the rows that each takes; None where there can be none."""


_KNOWN: WeakKeyDictionary[BNN, dict[Any, _Known | None]] = WeakKeyDictionary()


class NetworkModel:
    """The model of a `BNN`, for `map_draws`."""

    def __init__(self, model: BNN, description: Description, known: _Known, draws: int) -> None:
        self._model, self._likelihood, self._known = model, model.likelihood, known
        self._activations = description.row_cost
        work = description.size // 50 + description.row_cost * (len(model.weight_names) + 1) // 2
        is_long = work * description.rows.count * draws >= _COMPILED_WORK
        self._compiles = is_long and model.dtype in (torch.float32, torch.float64)
        fitting = 2 * _CACHED_ELEMENTS // self._activations
        self._tile = 1024 if fitting >= 8192 else 2 ** min(8, max(3, fitting.bit_length() - 1))
        self._group = min(16, max(1, _CALL_WORK // (work * self._tile)))
        self.row_cost = known.row_cost

    @classmethod
    def of(cls, description: Description, draws: int) -> "NetworkModel | None":
        """None unless the network is a plain function from one tensor of rows to another."""
        model = description.model
        if type(model) is not BNN or description.obstacle or model.device.type != "cpu":
            return None
        x = description.sample.arguments["x"]
        if not isinstance(x, Tensor) or description.rows.input_axes.get("x") != 0:
            return None
        if torch.is_autocast_enabled("cpu"):
            return None
        known, key = _KNOWN.setdefault(model, {}), (x.shape[1:], x.dtype)
        if key not in known:
            weights = {name: description.typical[name] for name in model.weight_names}
            try:
                known[key] = _study(model, weights, x[[0] * _CHECKED_ROWS])
            except Exception:  # As from a likelihood that cannot be drawn from.
                known[key] = None
        found = known[key]
        return None if found is None else cls(model, description, found, draws)

    def __call__(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        return self._likelihood(_call(self, x, *self._model.draw_weights().values()), y)

    def once(self, *arguments: Tensor) -> Tensor:
        """The output for one draw of each weight, and then the rows."""
        *weights, x = arguments
        return self._model.output(dict(zip(self._model.weight_names, weights, strict=True)), x)

    def many(self, weights: Sequence[Tensor], x: Tensor) -> Tensor:
        """The outputs for draws of each weight, draws first."""
        usual = x.shape[1:] == self._known.row  # A loader may pad each batch to its own length.
        like = self._known.output if usual else self.once(*(each[0] for each in weights), x)[0]
        out = like.new_empty(len(weights[0]), len(x), *like.shape)
        if usual and self._compiles and 2 * len(x) >= self._tile and self._by_xla(weights, x, out):
            return out
        size = _CACHED_ELEMENTS // (len(x) * self._activations)
        map_plainly(lambda *draw: self.once(*draw, x), weights, out, size)
        return out

    def _by_xla(self, weights: Sequence[Tensor], x: Tensor, out: Tensor) -> bool:
        """Fill `out`, and say whether it agrees with torch on a few rows of the last draw."""
        from ..compile.tiled import Tiled

        last, programs = [weight[-1] for weight in weights], self._known.programs
        if self._tile not in programs:
            tile = x[torch.arange(self._tile) % len(x)]
            try:
                programs[self._tile] = Tiled(self.once, last, tile, self._group)
            except RuntimeError:  # `CompileError` among them.
                programs[self._tile] = None
        if programs[self._tile] is None:
            return False
        try:
            programs[self._tile](weights, x, out)
        except CompileError:
            programs[self._tile] = None
            return False
        expected = self.once(*last, x[-_CHECKED_ROWS:])
        error = (out[-1, -_CHECKED_ROWS:] - expected).norm()
        return bool(error <= _TOLERANCE * expected.norm())


class _OverDraws(torch.autograd.Function):
    """Under `vmap`, this hands all of the draws over at once."""

    @staticmethod
    def forward(model: NetworkModel, x: Tensor, *weights: Tensor) -> Tensor:
        return model.once(*weights, x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """No gradient is wanted."""

    @staticmethod
    def vmap(info: Any, axes: Any, model: NetworkModel, x: Tensor, *weights: Tensor) -> Any:
        stacks = [
            each.expand(info.batch_size, *each.shape) if axis is None else each.movedim(axis, 0)
            for each, axis in zip(weights, axes[2:], strict=True)
        ]
        return model.many([stack.detach() for stack in stacks], x.detach()), 0


# As one call of torch's, it is out of the sight of the mode that `map_draws` has on.
_call: Callable[..., Tensor] = wrap_torch_function(lambda model, x, *weights: (x,))(
    _OverDraws.apply
)


def _study(model: BNN, weights: dict[str, Tensor], x: Tensor) -> _Known | None:
    """None for a network that draws, speaks to Pyro, or has frozen layers for `vmap` to share."""
    if len([*model.copy_network().parameters()]) > len(weights):
        return None
    with isolated(0), pyro.get_param_store().scope(), torch.no_grad():
        state = torch.get_rng_state()
        with pyro.poutine.trace() as seen:
            output = model.output(weights, x)
        if len(seen.trace) or not torch.equal(state, torch.get_rng_state()):
            return None
        if not isinstance(output, Tensor) or output.shape[:1] != x.shape[:1]:
            return None
        with Shapes() as shapes:
            model.likelihood(output)
    largest = max(shape.numel() for shape in {output.shape, *shapes.seen})
    return _Known(x.shape[1:], output[0], -(-largest // len(x)))
