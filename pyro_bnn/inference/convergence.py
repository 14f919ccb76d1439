"""Judge a run of NUTS by quantities that a network's symmetries leave alone."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from arviz_stats.base import array_stats
from torch import Tensor

from ..distributions.tools import is_positive
from ..model.blockwise import split_total, whole_total
from ..model.sites import Message, is_deterministic
from ..posterior.base import Posterior
from ..posterior.diagnostics import Diagnostics
from ..posterior.evaluation import concatenate
from ..posterior.outputs import NoMoments, mean_of
from ..posterior.vectorise import Tensors

MAX_R_HAT = 1.05
MIN_ESS = 100
MAX_DIVERGENT = 0.01
WATCHED = 32
"""How many predictions, and how many elements of a scale, are judged."""


def judge(
    posterior: Posterior, stats: Tensors, sites: Sequence[str], precision: torch.dtype
) -> Diagnostics:
    """The posterior's diagnostics, with R-hat, effective sample sizes and the verdict."""
    r_hat, ess = {}, {}
    for name, draws in _quantities(posterior, sites).items():
        found = _r_hat_and_ess(posterior.by_chain(draws))
        if found is not None:
            r_hat[name], ess[name] = found
    divergences, total = int(stats["diverging"].sum()), len(stats["diverging"])
    problems = [f"R-hat of {name} is {v:.2f}" for name, v in r_hat.items() if not v <= MAX_R_HAT]
    if not r_hat:
        problems.append("the chains are too short to judge, or never moved")
    elif not min(ess.values()) >= MIN_ESS:
        name = min(ess, key=ess.__getitem__)
        problems.append(f"the effective sample size of {name} is {ess[name]:.0f}")
    if divergences > MAX_DIVERGENT * total:
        problems.append(f"{divergences} of {total} draws diverged (raise target_accept)")
    rounding = float(stats["lp"].abs().median()) * torch.finfo(precision).eps
    if precision != torch.float64 and rounding > (0.005 if problems else 0.02):
        problems.append(f"{precision} rounds the log density by {rounding:.1g}; use float64")
    return replace(
        posterior.diagnostics,
        converged=not problems,
        problems=tuple(problems),
        r_hat=r_hat,
        ess=ess,
        divergences=divergences,
    )


def _quantities(posterior: Posterior, named: Sequence[str]) -> Tensors:
    description = posterior.dataset.description
    scales = [name for name, site in description.latents.items() if is_positive(site.support)]

    def read(sites: dict[str, Message]) -> Tensors:
        scored = {n: m for n, m in sites.items() if m["is_observed"] and not is_deterministic(m)}
        found = split_total(description, scored)
        means = []
        for name in description.of_kind("observed"):
            with suppress(NoMoments):
                means.append(_some(mean_of(sites[name])))
        if means:
            found["the predictions"] = torch.cat(means)
        # Sorting makes scales for each unit blind to the order of the units.
        found |= {repr(name): _some(sites[name]["value"].reshape(-1).sort()[0]) for name in scales}
        return found | {repr(name): sites[name]["value"] for name in named}

    blocks = [concatenate(block) for block in posterior.evaluation(draws=None, seed=0).blocks(read)]
    found = {name: value for name, value in blocks[0].items() if name not in ("rows", "other")}
    if "the predictions" in found:
        every = torch.cat([block["the predictions"] for block in blocks], 1)
        found["the predictions"] = every[:, _spread(every.shape[1])]
    return {"the log likelihood": whole_total(blocks), **found}


def _spread(size: int) -> Tensor:
    return torch.linspace(0, size - 1, min(size, WATCHED), dtype=torch.float64).long()


def _some(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1)[_spread(tensor.numel())]


def _r_hat_and_ess(draws: Tensor) -> tuple[float, float] | None:
    """The worst over the elements that vary, or None if none does."""
    array = draws.reshape(*draws.shape[:2], -1).permute(2, 0, 1).double().cpu().numpy()
    array = array[np.isfinite(array).all((1, 2))]
    array = array[np.ptp(array, axis=(1, 2)) > 0]
    if not len(array) or array.shape[2] < 8:
        return None
    if array.shape[1] == 1:  # R-hat needs two chains, so a single one is compared with itself.
        array = array[..., : array.shape[2] // 2 * 2].reshape(len(array), 2, -1)
    with np.errstate(all="ignore"):
        return float(array_stats.rhat(array).max()), float(array_stats.ess(array).min())
