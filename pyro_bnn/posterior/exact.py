"""The draws of an exact sampler, whose free energy is the model's own."""

import numpy as np
import torch
from torch import Tensor

from ..compile import CompileError
from ..model.sites import run
from ..objectives.log_joint import LogJoint
from ..runtime import derive_seed
from .empirical import DrawsPosterior
from .estimate import Estimate
from .evaluation import concatenate
from .vectorise import Tensors, map_draws

_DRAWS = 200
_MAX_TEMPERATURES = 20_000
_MAX_WORK = 1e9
"""Temperatures times rows times latent values: about a minute on two cores."""
MAX_SPREAD = 2.0
"""Where runs differ by more, in nats, their mean weight is likely to fall short of the evidence."""


class ExactPosterior(DrawsPosterior):
    @torch.inference_mode(False)
    def _free_energy(self, draws: int | None, seed: int, *, progress: bool | None) -> Estimate:
        """The negative log evidence, by annealing from the prior. It does not rest on the chains.

        `draws` is the number of temperatures. Where the runs disagree by more than 2 nats, the
        result is marked as an upper bound.
        """
        from ..objectives.annealing import Annealer  # This imports JAX.

        description, data = self.dataset.description, self.dataset.in_memory()
        joint = LogJoint(description)

        def flat(values: Tensors) -> Tensors:
            return {"flat": joint.flatten(values, description.sample)}

        def from_prior() -> Tensors:
            sites = run(self._model, description.sample)
            return flat({name: sites[name]["value"] for name in description.latents})

        try:
            prior = concatenate(self._fresh_chunks(from_prior, _DRAWS, derive_seed(seed, 0)))
        except NotImplementedError:
            raise ValueError("an improper prior gives no evidence") from None
        count = max(_DRAWS // self.chains, 2) * self.chains
        with self._parameters.running(0):
            own = map_draws(flat, concatenate(self._chunks(count, seed)), count)["flat"]
        spread = self.by_chain(own).var(1).mean(0).sqrt()  # Chains may sit in mirrored modes.
        try:
            annealer = Annealer(joint, data, self._parameters, prior["flat"], spread)
        except CompileError as error:
            raise ValueError(f"annealing needs a model that compiles, but {error}") from None
        work = description.size * description.rows.count
        most, aim = min(_MAX_TEMPERATURES, int(_MAX_WORK / work)), 0.03 if work <= 1e4 else 0.08
        weights = annealer.log_weights(draws, aim, most, seed, progress)
        return from_log_weights(torch.from_numpy(weights))


def from_log_weights(weights: Tensor) -> Estimate:
    """The negative log of the runs' mean weight.

    The error adds to the jackknife's the distance to what normal log weights would give, which
    grows where the few largest weights decide the mean.
    """
    count, finite = len(weights), weights[weights.isfinite()]
    if len(finite) < 3:
        raise ValueError("annealing failed: almost every run met a likelihood of zero")
    # A run that falls far behind all others weighs nothing, and says nothing of their spread.
    middle = finite.median()
    finite = finite[finite >= middle - 10 * (finite - middle).abs().median()]
    value = np.log(count) - float(weights.logsumexp(0))
    left_out = weights.expand(count, -1).masked_fill(torch.eye(count, dtype=torch.bool), -np.inf)
    jackknife = float(left_out.logsumexp(1).std(correction=0)) * np.sqrt(count - 1)
    if_normal = np.log(count / len(finite)) - float(finite.mean() + finite.var() / 2)
    stderr = float(np.hypot(jackknife, value - if_normal))
    return Estimate(float(value), stderr, is_bound=bool(finite.std() > MAX_SPREAD))
