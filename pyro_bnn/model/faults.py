"""Find out why a model cannot score its data."""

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
                    if not msg["is_observed"] and not msg["fn"].support.check(msg["value"]).all():
                        return f"the site {name!r} left its support, {msg['fn'].support}"
                    return "; ".join([f"the site {name!r} has no finite log probability", *flaws])
    return None


def require_reads_targets(dataset: Dataset, parameters: Parameters) -> None:
    """Refuse a model that observes the same with and without `y`, as under `poutine.condition`."""
    description = dataset.description
    observed = description.of_kind("observed")
    names = [n for n in description.scored_axes if n in observed and observed[n].has_value]
    if not (names and description.sample.targets):
        return
    try:
        with parameters.running(0), torch.no_grad():
            sites = run(dataset.model, description.sample.without_targets())
    except Exception:  # It cannot run without its targets, so it does read them.
        return
    if all(name in sites and sites[name]["is_observed"] for name in names):
        raise ValueError(f"the model fixes the value of {names[0]!r}, so it would not score this y")
