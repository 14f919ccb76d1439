"""NumPyro's NUTS on a Pyro model."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from ..capacity import require_memory
from ..model.dataset import Dataset, load_dataset
from ..model.parameters import Parameters
from ..model.snapshot import snapshot
from ..posterior.base import Posterior
from ..posterior.diagnostics import Diagnostics
from ..posterior.exact import ExactPosterior
from ..runtime import derive_seed, require_count, resolve_seed
from ..storage import PathLike
from .checkpoint import Checkpoint, Interrupted, interruptible
from .identity import identify

if TYPE_CHECKING:
    from .chains import Chains
    from .kernel import Settings
    from .starts import Init, Space


@interruptible("nuts")
@torch.inference_mode(False)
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
    from .chains import Chains  # These import JAX.
    from .kernel import Settings
    from .potential import make_potential
    from .starts import Space

    started = time.perf_counter()
    file = None if checkpoint is None else Checkpoint(checkpoint, "nuts")
    seed = resolve_seed(seed) if file is None else file.seed(seed)
    chains = require_count("chains", chains)
    _require_options(target_accept, dtype, init)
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
    _require_room(dataset.description.size, chains, settings)
    saved = None
    if file is not None:
        options = settings._asdict() | {"dtype": str(dtype), "chains": chains, "centred": centred}
        saved = file.claim(seed, options | identify(dataset, parameters, init))
    space = Space.of(dataset, parameters, centred=centred)
    if saved is not None and init in (None, "svi"):  # A resumed run needs no starting fits.
        init = "prior"
    starts = space.starts(init, x, y, chains, seed)
    potential = make_potential(space.joint, space.data, parameters, starts[0], settings)
    if potential.reason is not None:
        message = f"nuts calls torch for each gradient, which is slow, because {potential.reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    run = Chains(potential, settings, starts, derive_seed(seed, 2))
    if saved is not None:
        run.restore(saved)
    precision = dtype if potential.reason is None else starts[0].dtype
    posterior = partial(_posterior, run, space, potential.reason, sites, precision, started)
    result = _finish(run, posterior, file, progress)
    if not result.diagnostics.converged:
        warnings.warn(f"nuts: {result.diagnostics.verdict}", RuntimeWarning, stacklevel=4)
    return result


def _require_options(target_accept: float, dtype: torch.dtype, init: "Init") -> None:
    if not 0 < target_accept < 1:
        raise ValueError(f"target_accept must lie between 0 and 1, not {target_accept!r}")
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"dtype must be torch.float64 or torch.float32, not {dtype!r}")
    if isinstance(init, str) and init not in ("svi", "prior"):
        raise ValueError(f"init must be 'svi', 'prior', a posterior or a dict, not {init!r}")


def _require_samplable(dataset: Dataset, parameters: Parameters, sites: Sequence[str]) -> None:
    description = dataset.description
    parameters.require_none("NUTS")
    description.require_targets()
    description.require_continuous("NUTS")
    description.require_densities()
    description.require_sites(sites)


def _require_room(size: int, chains: int, settings: "Settings") -> None:
    require_memory(
        f"NUTS with {chains * settings.draws:,} draws of {size:,} values",
        3 * 8 * chains * size * (settings.draws + settings.dense_mass * size),
        torch.device("cpu"),
        "take fewer chains or draws, or fit a guide" + "; or drop dense_mass" * settings.dense_mass,
    )


def _finish(
    run: "Chains",
    posterior: Callable[[], Posterior | None],
    file: Checkpoint | None,
    progress: bool | None,
) -> Posterior:
    """Run the chains to their end. Ctrl-C keeps the checkpoint and the draws so far."""

    def save(*, now: bool = False) -> None:
        if file is not None and (now or file.due):
            file.write(run.saved())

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
    return result


def _posterior(
    run: "Chains",
    space: "Space",
    reason: str | None,
    sites: Sequence[str],
    precision: torch.dtype,
    started: float,
) -> Posterior | None:
    """Of the draws so far, and judged. `reason` is why the run is not compiled."""
    from .convergence import judge  # This imports ArviZ.

    if (found := run.draws()) is None:
        return None
    (count, flat, stats), dataset = found, space.dataset
    fitted = dataset.model, space.constrain(flat), space.parameters, dataset
    made = partial(ExactPosterior, *fitted, chains=count, stats=stats)
    diagnostics = Diagnostics(
        method="nuts",
        engine="compiled" if reason is None else "eager",
        engine_reason=reason,
        steps=run.settings.warmup + len(flat) // count,
    )
    diagnostics = judge(made(diagnostics), stats, sites, precision)
    return made(replace(diagnostics, seconds=time.perf_counter() - started))
