"""NumPyro's NUTS on a Pyro model."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Cauchy, Laplace, Normal, StudentT

from ..distributions.tools import is_real, typical_value, unwrap
from ..guides.layers import find_layers
from ..model.data import Data
from ..model.dataset import Dataset, load_dataset
from ..model.description import BLOCK_ELEMENTS, Description
from ..model.faults import explain_failure
from ..model.parameters import Parameters
from ..model.sites import Sites
from ..model.snapshot import snapshot
from ..objectives.log_joint import LogJoint
from ..posterior.base import Posterior
from ..posterior.diagnostics import Diagnostics
from ..posterior.evaluation import concatenate
from ..posterior.exact import ExactPosterior
from ..posterior.vectorise import Tensors, map_draws
from ..runtime import derive_seed, require_count, resolve_seed
from ..storage import PathLike
from .checkpoint import Checkpoint, Interrupted
from .identity import identify

_START_ATTEMPTS = 20
_LOCATION_SCALE = (Cauchy, Laplace, Normal, StudentT)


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
    init: Posterior | Mapping[str, Any] | None = None,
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
        warmup: Steps of adaptation in each chain.
        draws: Draws kept from each chain.
        init: A posterior to draw each chain's start from, or values by site. By default each
            chain starts at its own point near the middle of the prior.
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

    started = time.perf_counter()
    file = None if checkpoint is None else Checkpoint(checkpoint, "nuts")
    seed = resolve_seed(seed) if file is None else file.seed(seed)
    chains = require_count("chains", chains)
    if not 0 < target_accept < 1:
        raise ValueError(f"target_accept must lie between 0 and 1, not {target_accept!r}")
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"dtype must be torch.float64 or torch.float32, not {dtype!r}")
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
    saved = None
    if file is not None:
        options = settings._asdict() | {"dtype": str(dtype), "chains": chains, "centred": centred}
        saved = file.claim(seed, options | identify(dataset, parameters, init))
    with parameters.running(0):
        non_centred = frozenset() if centred else _with_latent_scale(dataset.description)
    joint, data = LogJoint(dataset.description, non_centred), dataset.in_memory()
    starts = [
        _start(joint, data, dataset, parameters, init, derive_seed(seed, 1, chain))
        for chain in range(chains)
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


def _with_latent_scale(description: Description) -> frozenset[str]:
    """The weights and biases of a network whose prior scale is latent.

    The data leave most of a network's directions to the prior, where weights and scale form a
    funnel. They pin a single layer's, which is better sampled as it is.
    """
    real = [name for name, site in description.latents.items() if is_real(site.support)]
    layers, sites = find_layers(description, real)
    priors = {n: unwrap(sites[n]["fn"])[0] for layer in layers.values() for n in layer.sites}
    return frozenset(
        name
        for name, prior in priors.items()
        if len(layers) > 1 and isinstance(prior, _LOCATION_SCALE) and prior.scale.requires_grad
    )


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


def _start(
    joint: LogJoint, data: Data, dataset: Dataset, parameters: Parameters, init: Any, seed: int
) -> Tensor:
    """A point of finite density."""
    description = dataset.description
    if isinstance(init, Posterior):
        drawn = description.conform(init.sample(1, seed=seed))
        given = {name: value[0] for name, value in drawn.items()}
    else:
        description.require_sites(init or ())
        given = {
            name: torch.as_tensor(value).detach().to(like).expand_as(like)
            for name, value in (init or {}).items()
            for like in [description.sites[name].typical]
        }

    def choose(msg: dict[str, Any]) -> Tensor | None:
        return given[msg["name"]] if msg["name"] in given else typical_value(msg["fn"])

    for attempt in range(_START_ATTEMPTS):
        with parameters.running(derive_seed(seed, attempt)), torch.no_grad():
            with Sites(choose) as sites:
                description.sample.call(description.model)
            values = {name: sites.messages[name]["value"] for name in description.latents}
            flat = joint.flatten(values, description.sample)
            if joint.potential(flat, data).isfinite():
                return flat
    cause = explain_failure(dataset, parameters, values) or "a start lies outside its support"
    raise ValueError(f"NUTS found no start of finite density: {cause}")


def _constrain(joint: LogJoint, data: Data, parameters: Parameters, flat: Tensor) -> Tensors:
    description = joint.description
    cost = description.size + description.rows.count * description.row_cost
    with parameters.running(0):
        return concatenate(
            map_draws(lambda draw: joint.constrain(draw["flat"], data), {"flat": part}, len(part))
            for part in flat.split(max(1, BLOCK_ELEMENTS // cost))
        )
