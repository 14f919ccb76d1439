"""Sum a log density over blocks of rows.

A site without rows turns up again in each block, and counts in the first alone.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from .description import Description
from .sites import Message, is_deterministic, total_log_prob


def block_terms(description: Description, sites: Mapping[str, Message], index: int) -> list[Tensor]:
    """What each site of a run adds, where the run was on the block of this `index`."""
    return [
        total_log_prob(msg)
        for name, msg in sites.items()
        if not is_deterministic(msg) and (index == 0 or name in description.rows.site_axes)
    ]


def split_total(description: Description, sites: Mapping[str, Message]) -> dict[str, Tensor]:
    """For a run that does not know its block: the sums of the sites with `rows`, and `other`."""
    totals = {name: total_log_prob(msg).double() for name, msg in sites.items()}
    zero, axes = torch.zeros_like(next(iter(totals.values()))), description.rows.site_axes
    return {
        "rows": sum((total for name, total in totals.items() if name in axes), zero),
        "other": sum((total for name, total in totals.items() if name not in axes), zero),
    }


def whole_total(blocks: Iterable[Mapping[str, Tensor]]) -> Tensor:
    """From the `split_total` of each block."""
    first, *others = blocks
    return sum((block["rows"] for block in others), first["rows"]) + first["other"]
