"""Where dropout's masks come from: fresh noise for each row, or one key for all rows."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

KEY_SIZE = 4
"""How many uniform numbers make a key. Even in half precision they hold 32 bits."""
_BITS = 24

Order = Literal["rows", "major", "minor"]
"""An axis has an entry a row; or several, with those of one row together, or interleaved."""
Layout = dict[int, Order]
"""The axes of a tensor that grow with the rows."""


class Request(NamedTuple):
    """One call of dropout."""

    x: Tensor
    p: float
    axes: int
    """The mask varies along this many leading axes, and is constant along the rest."""
    steps: Tensor | None = None
    """For a packed sequence, the time step of each entry of axis 0."""


class Masks(Protocol):
    def __call__(self, request: Request) -> Tensor | None:
        """True for what is kept, in a shape that broadcasts; or None to leave `x` as it is."""


def no_masks(request: Request) -> None:
    return None


def independent_masks(request: Request) -> Tensor:
    x = request.x
    shape = x.shape[: request.axes] + (1,) * (x.dim() - request.axes)
    return torch.rand(shape, device=x.device, dtype=torch.float32) >= request.p


class SharedMasks:
    """Masks that depend on the key, the call and the place within a row, but not on the row.

    They are hashed, not drawn, so a draw is a plain tensor that `vmap` can map over. `layouts` has
    an entry for each call; without it, the input counts as one row.
    """

    def __init__(self, key: Tensor, rows: int, layouts: Sequence[Layout] | None) -> None:
        self.rows, self.layouts, self.calls = rows, layouts, 0
        self.seed = torch.zeros((), dtype=torch.int64, device=key.device)
        for word in (key.detach().float() * 2**_BITS).long().unbind(-1):
            self.seed = _mix(self.seed + word + _odd(0))

    def __call__(self, request: Request) -> Tensor:
        x, layout = request.x, self._next_layout(request)
        counter = _mix(self.seed + _odd(self.calls)).to(x.device)
        for axis in range(request.axes):
            if axis == 0 and request.steps is not None:
                places = request.steps.to(x.device)
            else:
                places = self._places(x.shape[axis], layout.get(axis), x.device)
            after = x.dim() - 1 - axis
            counter = counter + places.reshape(-1, *[1] * after) * _odd(-1 - after)
        return _mix(counter) & (2**_BITS - 1) >= round(request.p * 2**_BITS)

    def _next_layout(self, request: Request) -> Layout:
        self.calls += 1
        if self.layouts is None or request.steps is not None:
            return {}
        shape = request.x.shape
        layout = self.layouts[self.calls - 1] if self.calls <= len(self.layouts) else None
        if layout is None or any(
            axis >= len(shape) or (order != "rows" and shape[axis] % self.rows)
            for axis, order in layout.items()
        ):
            raise _unshareable(self.calls, shape, "it depends on the values in the rows")
        return layout

    def _places(self, size: int, order: Order | None, device: torch.device) -> Tensor:
        if order is None:
            return torch.arange(size, device=device)
        if order == "rows":
            return torch.arange(1, device=device)
        places = torch.arange(size, device=device)
        return places % (size // self.rows) if order == "major" else places // self.rows


def find_layouts(run: Callable[[list[int], Masks], object]) -> list[Layout]:
    """Where each call has its rows. `run(rows, masks)` runs the model on those of its rows."""

    def calls(rows: list[int]) -> list[Request]:
        seen: list[Request] = []
        run(rows, lambda request: seen.append(request._replace(x=request.x.clone())))
        return seen

    # Copies of one row, so that nothing but their number changes a shape.
    twos, threes, mixed = calls([0, 0]), calls([0, 0, 0]), calls([0, 0, -1])
    if len(twos) != len(threes):
        raise ValueError(
            "the model calls dropout more often for more rows, so the rows cannot share a mask; "
            "apply it to all rows at once"
        )
    layouts = []
    for index, (two, three) in enumerate(zip(twos, threes, strict=True)):
        if len(mixed) == len(threes) and mixed[index].x.shape == three.x.shape:
            three = mixed[index]  # A row that differs tells the orders apart more surely.
        layouts.append({} if two.steps is not None else _layout(index + 1, two.x.shape, three.x))
    return layouts


def _layout(call: int, two: torch.Size, three: Tensor) -> Layout:
    layout: Layout = {}
    if len(two) != three.dim():
        raise _unshareable(call, two, "its number of axes depends on the rows")
    for axis, (before, size) in enumerate(zip(two, three.shape, strict=True)):
        if before == size > 0:
            continue
        if before * 3 != size * 2:
            raise _unshareable(call, two, f"its axis {axis} is no multiple of the rows")
        # An empty axis is a selection of rows that left this one out.
        order = "rows" if size in (0, 3) else _order(three.movedim(axis, 0))
        if order is None:
            raise _unshareable(call, two, f"the rows cannot be told apart along its axis {axis}")
        layout[axis] = order
    return layout


def _order(merged: Tensor) -> Order | None:
    """The split of axis 0 under which the first two rows agree, and the third differs most."""
    size, limits = float(merged.nan_to_num().abs().max()), torch.finfo(merged.dtype)
    splits: dict[Order, Tensor] = {
        "major": merged.unflatten(0, (3, -1)),
        "minor": merged.unflatten(0, (-1, 3)).transpose(0, 1),
    }
    twin, other = (
        {
            order: float((rows[i] - rows[0]).nan_to_num().abs().max())
            for order, rows in splits.items()
        }
        for i in (1, 2)
    )
    closest = min(twin.values())
    if closest > max(1e-3, 4 * limits.eps) * size:
        return None
    agreeing = [order for order in splits if twin[order] <= closest + 8 * limits.eps * size]
    return max(agreeing, key=lambda order: other[order])


def _unshareable(call: int, shape: torch.Size, reason: str) -> ValueError:
    return ValueError(
        f"the rows cannot share a mask in the model's dropout call number {call}, on a tensor of "
        f"shape {tuple(shape)}: {reason}"
    )


_MULTIPLIERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _odd(index: int) -> int:
    """An odd 64-bit constant for each index, with no simple relation between them."""
    value = (index + 2**32) * 0x9E3779B97F4A7C15 % 2**64
    for multiplier in _MULTIPLIERS:
        value = (value ^ value >> 31) * multiplier % 2**64
    return _signed(value | 1)


def _mix(z: Tensor) -> Tensor:
    """SplitMix64's finaliser. torch's shift keeps the sign, which the `&` takes off."""
    for shift, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        z = (z ^ (z >> shift) & (2 ** (64 - shift) - 1)) * _signed(multiplier)
    return z ^ (z >> 31) & (2**33 - 1)
