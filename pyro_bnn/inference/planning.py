"""From the arguments of `svi` to a checked fit that is ready to start."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pyro
import torch
from pyro.optim import PyroOptim
from pyro.poutine.guide import GuideMessenger

from ..capacity import require_memory
from ..guides import Guide
from ..model.dataset import Dataset, load_dataset, split_pair
from ..model.description import Description
from ..model.parameters import Parameters
from ..model.sites import Message
from ..model.snapshot import snapshot
from ..objectives.elbo import run_guide
from ..posterior.base import Posterior
from ..runtime import derive_seed, require_count, require_positive, resolve_seed
from .batches import make_batches
from .fit import Fit
from .schedule import Schedule, default_lr
from .training import Training, is_optax
from .warm import near_loss, warmed


def plan_fit(
    model: Callable[..., Any],
    guide: Callable[..., Any],
    x: Any,
    y: Any,
    *,
    steps: int | None = None,
    batch_size: int | None = None,
    particles: int | None = None,
    lr: float | None = None,
    optimizer: Any = None,
    loss: Any = None,
    validation: Any = None,
    init: Posterior | None = None,
    engine: str = "auto",
    seed: int | None = None,
) -> Fit:
    started, seed = time.perf_counter(), resolve_seed(seed)
    steps = None if steps is None else require_count("steps", steps)
    optimizer = _with_rate(optimizer, lr)
    if engine not in ("auto", "compiled", "eager"):
        raise ValueError(f"engine must be 'auto', 'compiled' or 'eager', not {engine!r}")
    if isinstance(guide, type) or not callable(guide):
        raise TypeError(
            f"guide must be an instance, such as guides.MeanField(model), not {guide!r}"
        )
    if loss is not None and particles is not None:
        raise TypeError("a Pyro loss has its own num_particles, so particles must be left out")
    ours = guide if isinstance(guide, Guide) else None
    particles = None if particles is None else require_count("particles", particles)
    held_out = None if validation is None else split_pair("validation", validation)

    model, guide = snapshot(model, guide)
    if isinstance(guide, Guide):
        model = guide.adapt(model)
    dataset, parameters = load_dataset(model, x, y, Parameters(), derive_seed(seed, 0))
    dataset.description.require_targets()
    batches = make_batches(dataset, batch_size, derive_seed(seed, 1))
    if ours and ours.needs_all_rows and (batches.scale != 1 or dataset.loader is not None):
        raise ValueError(f"{type(guide).__name__} needs all rows at each step, in memory")
    if dataset.loader is None:
        _require_memory(dataset.description, batches.scale)
    parameters, drawn = _set_up(guide, dataset, parameters, init, derive_seed(seed, 2))
    enumerating = isinstance(loss, pyro.infer.TraceEnum_ELBO)
    dataset.description.require_covered_by(drawn, enumerating=enumerating)
    if not (parameters.values or ours):
        raise ValueError("neither the guide nor the model has a parameter to learn")
    particles = particles or (guide.particles if isinstance(guide, Guide) else 1)
    stuck = [n for n, msg in drawn.items() if not (msg["is_observed"] or msg["fn"].has_rsample)]
    reason = _why_eager(engine, optimizer, loss, stuck)
    if stuck and loss is None:
        loss = pyro.infer.Trace_ELBO(num_particles=particles)
    if loss is not None and isinstance(guide, GuideMessenger) and batches.scale != 1:
        raise ValueError("a messenger guide under a Pyro loss cannot be fitted in minibatches")
    training = Training(
        guide,
        parameters,
        batches,
        particles,
        optimizer,
        loss,
        derive_seed(seed, 3),
        init is not None,
    )
    size = sum(value.numel() for value in parameters.values.values())
    schedule = Schedule(0, tolerance=0, converged=True)
    if size:
        schedule = _schedule(training, steps, init, is_new=bool(ours and not ours.sites))
    lr = lr or (guide.lr if isinstance(guide, Guide) else None) or default_lr(max(size, 1))
    return Fit(training, schedule, lr, held_out, started, engine, reason)


def _schedule(
    training: Training, steps: int | None, init: Posterior | None, *, is_new: bool
) -> Schedule:
    """`is_new` says that the guide was not set up before this fit."""
    guide, rows = training.guide, training.batches.dataset.description.rows.count
    tempering, haste = (guide.tempering, guide.haste) if isinstance(guide, Guide) else (0, 1.0)
    is_cold = is_new and init is None and training.loss is None
    schedule = Schedule(steps, 0.05 + 1e-3 * rows, tempering * is_cold, coldest=1 / (rows + 1))
    schedule.haste = haste
    if steps is None and training.optimizer is None and init is not None:
        schedule.near = near_loss(init, training.parameters, rows)
    return schedule


def _require_memory(description: Description, scale: float) -> None:
    """A step holds at least its largest activation, what that came from, and their gradients."""
    like = next(iter(description.sites.values())).typical
    rows = round(description.rows.count / scale)
    size = 4 * rows * description.row_cost * like.element_size()
    require_memory(f"a step on {rows:,} rows", size, like.device, "pass a smaller batch_size=")


def _with_rate(optimizer: Any, lr: float | None) -> Any:
    if lr is not None:
        require_positive("lr", lr)
    if isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            "svi trains a copy of the guide, so it needs a function that makes the optimiser, such "
            "as lambda params: torch.optim.Adam(params, lr=0.01)"
        )
    if optimizer is None or lr is None:
        return optimizer
    if is_optax(optimizer) or isinstance(optimizer, PyroOptim):
        raise TypeError("this optimizer has its own learning rate, so lr must be left out")
    return partial(optimizer, lr=lr)


def _why_eager(engine: str, optimizer: Any, loss: Any, stuck: list[str]) -> str | None:
    if engine == "eager":
        return "it was asked for"
    if loss is not None:
        return "the loss is Pyro's"
    if stuck:
        return f"the guide's site {stuck[0]!r} has no rsample, so it needs Pyro's estimator"
    if optimizer is not None and not is_optax(optimizer):
        return "the optimizer is torch's or Pyro's"
    return None


def _set_up(
    guide: Callable[..., Any],
    dataset: Dataset,
    parameters: Parameters,
    init: Posterior | None,
    seed: int,
) -> tuple[Parameters, dict[str, Message]]:
    """The guide's parameters at the start, beside the model's, and one run of the guide."""
    description = dataset.description
    drawn: dict[str, Message] = {}
    reads_rows = isinstance(guide, Guide) and guide.needs_all_rows

    def first_run() -> None:
        if isinstance(guide, Guide):
            guide.prepare(description)
        with torch.enable_grad():
            drawn.update(run_guide(guide, dataset.data if reads_rows else description.sample))

    parameters = parameters.extended(first_run, seed)
    if init is not None:
        parameters = warmed(guide, parameters, description, init, seed)
    return parameters, drawn
