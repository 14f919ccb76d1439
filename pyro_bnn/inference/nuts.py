"""NumPyro's NUTS on a Pyro model."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..capacity import require_memory
from ..model.data import Data
from ..model.dataset import Dataset, load_dataset
from ..model.description import BLOCK_ELEMENTS
from ..model.parameters import Parameters
from ..model.snapshot import snapshot
from ..objectives.log_joint import LogJoint
from ..posterior.base import Posterior
from ..posterior.diagnostics import Diagnostics
from ..posterior.evaluation import concatenate
from ..posterior.exact import ExactPosterior
from ..posterior.vectorise import Tensors, map_draws
from ..runtime import derive_seed, require_count, resolve_seed
from ..storage import PathLike
from .checkpoint import Checkpoint, Interrupted, interruptible
from .identity import identify


@interruptible("nuts")
def nuts(
    model: Callable[..., Any],
    x: Any = None,
    y: Any = None,
    *,
    chains: int = 4,
    warmup: int = 500,
    draws: int = 1000,
    target_accept: float = 0.8,
    max_tree_depth: int = 10,
    dense_mass: bool = False,
    init: Posterior | Mapping[str, Any] | str | None = None,
    sites: Sequence[str] = (),
    centred: bool = False,
    dtype: torch.dtype = torch.float64,
    checkpoint: PathLike | None = None,
    seed: int | None = None,
    progress: bool | None = None,
) -> Posterior:
    """Sample the posterior of `model`, with the chains spread over all cores.

    A network's symmetries make R-hat of its weights meaningless, so convergence is judged on the
    log likelihood, the predictions, the scales and divergences. A run that fails warns, and is
    marked wherever it is shown.

    Args:
        model: A Pyro model with continuous latent sites and no `pyro.param`, or a `BNN`.
        x: The inputs. A `DataLoader` is read into memory.
        y: The targets.
        chains: How many, each on a thread of its own.
        warmup: Steps of adaptation in each chain.
        draws: Draws kept from each chain.
        target_accept: What the step size is tuned to. A higher one takes shorter steps, and
            diverges less.
        max_tree_depth: A draw takes at most 2 to this power of gradients.
        dense_mass: Whether to adapt a full mass matrix, in place of a diagonal one.
        init: A posterior to draw each chain's start from, or values by site. With `"svi"` each
            chain starts from a short variational fit of its own, and with `"prior"` near the middle
            of the prior. The default is `"svi"` for a network of over 200 latent values.
        sites: Further sites that must converge.
        centred: Whether to move a network's weights as they are written. By default, those whose
            prior has a latent scale move in units of that scale. The posterior is the same.
        dtype: The precision of the log density. Draws come back in the model's own.
        checkpoint: A file to keep the chains in. The same call resumes from it.

    Raises:
        Interrupted: On Ctrl-C. Its `posterior` holds the draws so far.
    """
    from .chains import Chains  # These import JAX and ArviZ.
    from .convergence import judge
    from .kernel import Settings
    from .potential import make_potential
    from .starts import LARGE, network_sites, short_fits, start

    started = time.perf_counter()
    file = None if checkpoint is None else Checkpoint(checkpoint, "nuts")
    seed = resolve_seed(seed) if file is None else file.seed(seed)
    chains = require_count("chains", chains)
    if not 0 < target_accept < 1:
        raise ValueError(f"target_accept must lie between 0 and 1, not {target_accept!r}")
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"dtype must be torch.float64 or torch.float32, not {dtype!r}")
    if isinstance(init, str) and init not in ("svi", "prior"):
        raise ValueError(f"init must be 'svi', 'prior', a posterior or a dict, not {init!r}")
    settings = Settings(
        require_count("warmup", warmup, minimum=0),
        require_count("draws", draws),
        float(target_accept),
        require_count("max_tree_depth", max_tree_depth),
        bool(dense_mass),
        dtype,
    )
    (model,) = snapshot(model)
    dataset, parameters = load_dataset(model, x, y, Parameters(), derive_seed(seed, 0))
    sites = [sites] if isinstance(sites, str) else list(sites)
    _require_samplable(dataset, parameters, sites)
    size = dataset.description.size
    require_memory(
        f"NUTS with {chains * settings.draws:,} draws of {size:,} values",
        3 * 8 * chains * size * (settings.draws + settings.dense_mass * size),
        torch.device("cpu"),
        "take fewer chains or draws, or fit a guide" + "; or drop dense_mass" * settings.dense_mass,
    )
    saved = None
    if file is not None:
        options = settings._asdict() | {"dtype": str(dtype), "chains": chains, "centred": centred}
        named = {"init": init} if isinstance(init, str) else {}
        identity = identify(dataset, parameters, None if named else init)
        saved = file.claim(seed, options | identity | named)
    with parameters.running(0):
        network = network_sites(dataset.description)
    non_centred = frozenset(name for name, latent in network.items() if latent and not centred)
    joint, data = LogJoint(dataset.description, non_centred), dataset.in_memory()
    origins = [None if isinstance(init, str) else init] * chains
    wanted = init == "svi" or (init is None and network and dataset.description.size > LARGE)
    if wanted and saved is None:
        origins = [*short_fits(dataset, x, y, chains, derive_seed(seed, 3))]
    starts = [
        start(joint, data, dataset, parameters, origin, derive_seed(seed, 1, chain))
        for chain, origin in enumerate(origins)
    ]
    potential = make_potential(joint, data, parameters, starts[0], settings)
    if potential.reason is not None:
        message = f"nuts calls torch for each gradient, which is slow, because {potential.reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    run = Chains(potential, settings, starts, derive_seed(seed, 2))
    if saved is not None:
        run.restore(saved)

    def save(*, now: bool = False) -> None:
        if file is not None and (now or file.due):
            file.write(run.saved())

    def posterior() -> Posterior | None:
        if (found := run.draws()) is None:
            return None
        count, flat, stats = found
        values = _constrain(joint, data, parameters, flat)
        made = partial(
            ExactPosterior, model, values, parameters, dataset, chains=count, stats=stats
        )
        diagnostics = Diagnostics(
            method="nuts",
            engine="compiled" if potential.reason is None else "eager",
            engine_reason=potential.reason,
            steps=settings.warmup + len(flat) // count,
        )
        precision = dtype if potential.reason is None else starts[0].dtype
        diagnostics = judge(made(diagnostics), stats, sites, precision)
        return made(replace(diagnostics, seconds=time.perf_counter() - started))

    try:
        run.run(save, progress)
        save(now=True)
        result = posterior()
    except KeyboardInterrupt:
        save(now=True)
        so_far = posterior()
        when = "before its first draw" if so_far is None else f"at step {so_far.diagnostics.steps}"
        raise Interrupted(f"nuts was stopped {when}", so_far) from None
    assert result is not None
    if not result.diagnostics.converged:
        warnings.warn(f"nuts: {result.diagnostics.verdict}", RuntimeWarning, stacklevel=2)
    return result


def _require_samplable(dataset: Dataset, parameters: Parameters, sites: Sequence[str]) -> None:
    description = dataset.description
    if parameters.values:
        raise ValueError(
            f"the model has the pyro.param {next(iter(parameters.values))!r}, which NUTS can "
            "neither sample nor learn; give it a prior, or make it a constant"
        )
    description.require_targets()
    description.require_continuous("NUTS")
    description.require_densities()
    description.require_sites(sites)


def _constrain(joint: LogJoint, data: Data, parameters: Parameters, flat: Tensor) -> Tensors:
    description = joint.description
    cost = description.size + description.rows.count * description.row_cost
    with parameters.running(0):
        return concatenate(
            map_draws(lambda draw: joint.constrain(draw["flat"], data), {"flat": part}, len(part))
            for part in flat.split(max(1, BLOCK_ELEMENTS // cost))
        )
