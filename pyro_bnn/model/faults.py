"""Find out why a log density is not finite."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .dataset import Dataset
from .parameters import Parameters
from .sites import is_deterministic, run, total_log_prob
from .validation import require_scorable


def explain_failure(
    dataset: Dataset, parameters: Parameters, latents: Mapping[str, Tensor]
) -> str | None:
    """The first site that cannot be scored at `latents`, with any flaw in the data behind it."""
    whole = dataset.description.obstacle is not None
    for block in dataset.blocks(whole=whole):
        flaws = (dataset.data if dataset.loader is None else block).faults()
        with parameters.running(0), torch.no_grad():
            sites = run(dataset.model, block, latents)
            for name, msg in sites.items():
                require_scorable(msg)
                if not is_deterministic(msg) and not total_log_prob(msg).isfinite():
                    return "; ".join([f"the site {name!r} has no finite log probability", *flaws])
    return "; ".join(dataset.data.faults()) or None
