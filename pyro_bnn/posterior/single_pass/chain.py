"""The covariance between units, kept as the steps that made it.

Correlated weights put their variance in the directions that later layers ignore, so variances
alone overstate the outputs' many times. The whole covariance would cost the cube of the width. But
a last layer's few rows can be taken back through the steps, at a matrix product each.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from torch import Tensor

from .blocks import sandwich

Step = Callable[[Tensor], Tensor]
"""Of a matrix with a column for each unit, after any leading axes."""


@dataclass(frozen=True, eq=False)
class Chain:
    """An error that is linear in those of earlier chains, plus independent errors of its own."""

    variance: Tensor
    """That of the value which it describes. It says nothing of a value that has another."""
    links: Sequence[tuple["Chain", Step]]
    """Each earlier chain, and what takes a matrix on these units to one on its units."""
    own: Sequence[Step]
    """Each gives the covariance of a matrix times one of the independent errors."""
    order: int = field(default_factory=count().__next__)

    def covariance(self, matrix: Tensor) -> Tensor:
        """That of `matrix` times the error. Branches that share an error add up with signs."""
        waiting: dict[Chain, Tensor] = {self: matrix}
        parts = []
        while waiting:
            chain = max(waiting, key=lambda each: each.order)
            rows = waiting.pop(chain)
            parts += [part(rows).to(matrix) for part in chain.own]
            for earlier, back in chain.links:
                more = back(rows)
                waiting[earlier] = waiting[earlier] + more if earlier in waiting else more
        return sum(parts[1:], parts[0])


def independent_units(variance: Tensor) -> Step:
    return lambda matrix: sandwich(matrix, variance.to(matrix))
