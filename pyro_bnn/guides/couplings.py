"""Coupling layers: half of a vector sets an invertible map of the other half."""

import torch
from pyro.distributions.transforms import ConditionalSpline
from torch import Tensor, nn

# Saved files rest on these.
_BINS = 8
_SPLINE_BOUND = 5.0
_MAX_LOG_SCALE = 2.0
_MAX_INPUT = 4.0


def _soft_limit(x: Tensor, limit: float) -> Tensor:
    return limit * (x / limit).tanh()


class Coupling(nn.Module):
    """Maps the coordinates `moved` given all others, by an affine map or a spline and then one."""

    order: Tensor
    restore: Tensor

    def __init__(self, moved: Tensor, width: int, *, spline: bool, identity: bool) -> None:
        super().__init__()
        self.sizes = [int((~moved).sum()), int(moved.sum())]
        self.register_buffer("order", moved.int().argsort(stable=True))
        self.register_buffer("restore", self.order.argsort())
        self.parts = [1, 1, _BINS, _BINS, _BINS - 1] if spline else [1, 1]
        self.hidden = nn.Sequential(
            nn.Linear(self.sizes[0], width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        )
        self.head = nn.Linear(width, self.sizes[1] * sum(self.parts))
        if identity:
            nn.init.zeros_(self.head.weight)
            nn.init.zeros_(self.head.bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The result, and the log determinant of the map."""
        kept, moved = x.index_select(-1, self.order).split(self.sizes, -1)
        # Unbounded, a far draw grows from layer to layer into a tail that wrecks the fit.
        outputs = self.head(self.hidden(_soft_limit(kept, _MAX_INPUT))).unflatten(
            -1, (sum(self.parts), -1)
        )
        shift, raw, *knots = outputs.split(self.parts, -2)
        log_det = log_scale = _soft_limit(raw.squeeze(-2), _MAX_LOG_SCALE)
        if knots:
            spline = ConditionalSpline(
                lambda _: [each.mT.flatten(-2) for each in knots],
                self.sizes[1],
                _BINS,
                bound=_SPLINE_BOUND,
                order="quadratic",
            ).condition(kept)
            before, moved = moved, spline(moved)
            log_det = log_det + spline.log_abs_det_jacobian(before, moved)
        moved = moved * log_scale.exp() + shift.squeeze(-2)
        return torch.cat([kept, moved], -1).index_select(-1, self.restore), log_det.sum(-1)


def halves(size: int, count: int, boundary: int) -> list[Tensor]:
    """The coordinates that each of `count` layers moves; the layers of a pair move opposite ones.

    Every other pair parts the vector at `boundary`, so that one layer of a network can follow
    another. The rest part it at random.
    """
    masks: list[Tensor] = []
    for pair in range((count + 1) // 2):
        moved = torch.randperm(size) >= size // 2 if pair % 2 else torch.arange(size) >= boundary
        masks += [~moved, moved]
    return masks[:count]
