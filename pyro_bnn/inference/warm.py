"""Start a fit from an earlier posterior."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..guides import Guide
from ..model.description import Description
from ..model.parameters import Parameters
from ..posterior.base import Posterior
from ..posterior.normal import GaussianPosterior
from ..posterior.variational import GuidePosterior
from .schedule import NEAR


def point_of(init: Posterior, description: Description, seed: int) -> dict[str, Tensor]:
    """One draw, since the mean over a network's symmetric modes is no network at all.

    A site that `init` holds fixed takes that value, and one that it lacks, its usual start.
    """
    held = init.loc if isinstance(init, GaussianPosterior) else {}
    known = {name: value[None] for name, value in held.items()} | init.sample(1, seed=seed)
    if not known.keys() & description.latents.keys():
        raise ValueError(
            f"init has the sites {list(known)}, and none of this model's, "
            f"{list(description.latents)}"
        )
    starts = {name: site.start[None] for name, site in description.latents.items()}
    return {name: value[0] for name, value in description.conform(starts | known).items()}


def warmed(
    guide: Any, parameters: Parameters, description: Description, init: Posterior, seed: int
) -> Parameters:
    """The parameters of `init`, or for another family, those that centre on one of its draws."""
    if not isinstance(init, Posterior):
        raise TypeError(f"init must be a Posterior, not {type(init).__name__}")
    earlier = init.parameters.values if isinstance(init, GuidePosterior) else {}
    shared = {name: earlier[name] for name in parameters.values if name in earlier}
    for name, value in shared.items():
        if value.shape != parameters.values[name].shape:
            raise ValueError(
                f"init has the parameter {name!r} in shape {tuple(value.shape)}, but this fit "
                f"needs {tuple(parameters.values[name].shape)}"
            )
    if len(shared) < len(parameters.values):
        if not isinstance(guide, Guide):
            missing = next(name for name in parameters.values if name not in shared)
            raise ValueError(f"init is the fit of another guide: it has no parameter {missing!r}")
        draw = point_of(init, description, seed)
        with parameters.active():
            guide.start_at(draw)
    elif isinstance(guide, Guide):
        _take_structure(guide, parameters, init)
    values = {name: value.to(parameters.values[name], copy=True) for name, value in shared.items()}
    return replace(parameters, values=parameters.values | values)


def _take_structure(guide: Guide, parameters: Parameters, init: Posterior) -> None:
    """Parameters mean nothing without the positions drawn at set-up, such as a flow's halves."""
    own = {name: buffer for name, buffer in guide.named_buffers() if not buffer.is_floating_point()}
    earlier = init.guide if own else None
    if isinstance(earlier, Guide):
        for name, buffer in earlier.named_buffers():
            if name in own and own[name].shape == buffer.shape:
                own[name].copy_(buffer)
                with parameters.active():  # Its stand-in too.
                    own[name].copy_(buffer)


def near_loss(init: Posterior, parameters: Parameters, rows: int) -> float | None:
    """The highest loss that is near the optimum, if `init` is a converged fit of this guide."""
    same_guide = parameters.values.keys() <= init.parameters.values.keys()
    history = init.history if same_guide and init.diagnostics.converged else None
    if history is None or not len(history):
        return None
    last, before = history[-50:].mean(), rows
    with suppress(ValueError):  # A loaded posterior may lack its rows.
        before = init.dataset.description.rows.count
    return float(last["kl"] + last["fit"] * rows / before) + NEAR * rows
