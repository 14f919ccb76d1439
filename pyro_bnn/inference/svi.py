"""Stochastic variational inference."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..posterior.base import Posterior
from ..storage import PathLike
from .checkpoint import Checkpoint, Interrupted, interruptible
from .fit import FitError, Progress
from .planning import plan_fit
from .resuming import identify_fit

__all__ = ["FitError", "Interrupted", "Progress", "svi"]


@interruptible("svi")
@torch.inference_mode(False)
def svi(
    model: Callable[..., Any],
    guide: Callable[..., Any],
    x: Any = None,
    y: Any = None,
    *,
    steps: int | None = None,
    batch_size: int | None = None,
    particles: int | None = None,
    lr: float | None = None,
    optimizer: Any = None,
    loss: Any = None,
    validation: Any = None,
    callback: Callable[[Progress], bool | None] | None = None,
    init: Posterior | None = None,
    checkpoint: PathLike | None = None,
    engine: str = "auto",
    seed: int | None = None,
    progress: bool | None = None,
) -> Posterior:
    """Fit `guide` to the posterior of `model`, and learn any `pyro.param` in the model.

    Args:
        model: A Pyro model or a `BNN`.
        guide: One of `guides`, a Pyro autoguide, or a hand-written Pyro guide.
        x: The inputs, or a `DataLoader` of inputs and targets.
        y: The targets.
        steps: By default, until the loss levels off, and as many again to cool down.
        batch_size: Rows a step; by default all. The likelihood is scaled to all rows.
        particles: Draws of the guide a step; by default one, or as many as suit one of `guides`.
        lr: The peak learning rate. By default the guide's own, or from 0.02 down to 0.001 by size.
        optimizer: In place of Adam and our schedule: an optax transformation, a Pyro optimiser, or
            a function from parameters to a torch optimiser. The last two run eagerly.
        loss: A Pyro loss such as `TraceGraph_ELBO()`, in place of our ELBO. It runs eagerly.
        validation: `(x, y)` or a `DataLoader`. The state that predicts it best is returned.
        callback: Called with a `Progress` some 25 times a fit; returning True ends the fit.
        init: A posterior to start from. Refits to a growing dataset share their compilation, and
            take fewer steps if they start near their optimum.
        checkpoint: A file that is written every few seconds. If it exists, the same call goes on
            from it, to the result of an unbroken fit.
        engine: `"compiled"`, `"eager"`, or `"auto"`: compiled where that is right and faster.

    Raises:
        FitError: The loss stopped being finite. Its `posterior` holds the last good parameters.
        Interrupted: Ctrl-C. Its `posterior` holds the work so far.
    """
    file = None if checkpoint is None else Checkpoint(checkpoint, "svi")
    seed = seed if file is None else file.seed(seed)
    options: dict[str, Any] = {
        "steps": steps,
        "batch_size": batch_size,
        "particles": particles,
        "lr": lr,
        "optimizer": optimizer,
        "loss": loss,
        "validation": validation,
        "init": init,
        "engine": engine,
        "seed": seed,
    }
    fit = plan_fit(model, guide, x, y, **options)
    if file is not None and (state := file.claim(options["seed"], identify_fit(fit, options))):
        fit.restore(state)
    posterior = fit.run(callback, progress, file)
    if posterior.diagnostics.converged is False:
        warnings.warn(f"svi: {posterior.diagnostics.verdict}", RuntimeWarning, stacklevel=4)
    return posterior
