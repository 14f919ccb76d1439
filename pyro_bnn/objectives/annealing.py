"""Annealed importance sampling from the prior to the posterior (Neal, 2001), with HMC moves.

A short pilot finds the step size at each temperature, and how many temperatures are needed. The
runs that count then follow that fixed plan, so each one's weight is unbiased for the evidence.
"""

from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from ..compile.backend import gradient_hints, jit, on_device, to_jax
from ..compile.function import CACHE_SIZE
from ..compile.graph import Graph
from ..compile.keys import random_key
from ..compile.translate import evaluate
from ..model.data import Data
from ..model.parameters import Parameters
from ..runtime import Pacer, derive_seed, progress_bar
from .compiling import compile_checked, nudged
from .log_joint import LogJoint

RUNS = 16
LEAPFROGS = 10
PILOT = 500
_TARGET_ACCEPTANCE = 0.7
_MAX_TEMPERATURES_A_CALL = 256


class Annealer:
    """`prior` holds flat draws from the prior, and `spread` is the posterior's, by coordinate."""

    def __init__(
        self, joint: LogJoint, data: Data, parameters: Parameters, prior: Tensor, spread: Tensor
    ) -> None:
        def tempered(flat: Tensor, beta: Tensor) -> list[Tensor]:
            log_prior, log_likelihood = joint.prior_and_likelihood(flat, data)
            return [log_prior + beta * log_likelihood, log_likelihood]

        middle = prior.median(0).values
        self.program = compile_checked(
            tempered,
            [middle.clone().requires_grad_(), middle.new_ones(())],
            lambda: [nudged(middle), middle.new_full((), 0.5)],
            parameters,
            lambda program: None,
        )
        self.device = self.program.device
        prior = prior.double()
        # A quantile is blind to a heavy tail.
        of_prior = (prior - prior.median(0).values).abs().quantile(0.68, 0) ** -2
        of_data = (spread.double() ** -2 - of_prior).nan_to_num(posinf=0.0).relu()
        with on_device(self.device):
            self.draws, self.precisions = to_jax(prior), (to_jax(of_prior), to_jax(of_data))
            self.log_likelihoods, self.loop = _programs(self.program.graph, self.device)
            values = np.asarray(self.log_likelihoods(self.draws, self.program.constants))
        finite = values[np.isfinite(values)]
        if not len(finite):
            raise ValueError("the likelihood is not finite at any draw of the prior")
        # Below this inverse temperature the likelihood hardly tells the prior's draws apart.
        self.coldest = 1 / max(np.ptp(finite), 1.0)

    def log_weights(
        self, temperatures: int | None, error: float, most: int, seed: int, progress: bool | None
    ) -> np.ndarray:
        """One for each run. Without `temperatures`, as many as `error` needs, up to `most`."""
        weights, log_steps = self._run(self.draws[-RUNS:], PILOT, None, derive_seed(seed, 0), False)
        if temperatures is None:
            variance = np.var(weights[np.isfinite(weights)])
            wanted = np.nan_to_num(PILOT * variance / (RUNS * error**2), nan=most)
            temperatures = int(max(min(wanted, most), 2 * PILOT))
        window = np.ones(11)
        smooth = np.convolve(log_steps, window, "same") / np.convolve(log_steps**0, window, "same")
        plan = np.interp(np.linspace(0, 1, temperatures), np.linspace(0, 1, PILOT), smooth)
        return self._run(self.draws[:RUNS], temperatures, plan, derive_seed(seed, 1), progress)[0]

    def _run(
        self, starts: Array, count: int, plan: np.ndarray | None, seed: int, progress: bool | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log weights and the log step sizes, which adapt unless there is a `plan`."""
        betas = self.coldest * np.expm1(np.linspace(0, 1, count + 1) * np.log1p(1 / self.coldest))
        planned = np.full(count, np.nan) if plan is None else plan
        schedule = np.stack([np.arange(count), betas[:-1], betas[1:], planned], 1)
        state, used, pacer = (np.asarray(starts), np.zeros(RUNS), np.log(0.3)), [], Pacer()
        with on_device(self.device), progress_bar("annealing", count, progress) as bar:
            while len(schedule):
                taken = min(pacer.size, _MAX_TEMPERATURES_A_CALL, len(schedule))
                padded = np.resize(schedule[:taken], (_MAX_TEMPERATURES_A_CALL, 4))
                fixed = self.program.constants, self.precisions, random_key(seed)
                with pacer:
                    state, steps = jax.device_get(self.loop(state, padded, taken, *fixed))
                used.append(steps[:taken])
                schedule = schedule[taken:]
                bar.update(taken)
        return np.nan_to_num(state[1], nan=-np.inf, neginf=-np.inf), np.concatenate(used)


@lru_cache(CACHE_SIZE)
def _programs(graph: Graph, device: torch.device) -> tuple[Any, Any]:
    def tempered(flat: Array, beta: Any, constants: list[Array]) -> tuple[Array, Array]:
        density, likelihood = evaluate(graph, [flat, beta], constants, floats=torch.float64)
        return density, likelihood

    def move(
        flat: Array, key: Array, beta: Array, step: Array, constants: list[Array]
    ) -> tuple[Array, Array, Array]:
        """The next point, the log likelihood of the present one, and the chance of moving."""
        slope = jax.value_and_grad(lambda z: tempered(z, beta, constants), has_aux=True)
        first, second, third = jax.random.split(key, 3)
        # The few very short steps free a run from a valley that is narrower than the others'.
        step = step * (1.5 * jnp.sqrt(jax.random.uniform(first)))
        momentum = jax.random.normal(second, flat.shape)

        def leapfrog(_: Array, state: Any) -> Any:
            z, r, _, gradient = state
            r = r + step / 2 * gradient
            z = z + step * r
            (density, _), gradient = slope(z)
            return z, r + step / 2 * gradient, density, gradient

        (before, likelihood), gradient = slope(flat)
        z, r, after, _ = jax.lax.fori_loop(
            0, LEAPFROGS, leapfrog, (flat, momentum, before, gradient)
        )
        gain = after - before + (momentum @ momentum - r @ r) / 2
        chance = jnp.where(jnp.isnan(gain), 0, jnp.exp(jnp.minimum(gain, 0)))
        return jnp.where(jax.random.uniform(third) < chance, z, flat), likelihood, chance

    def loop(
        state: Any,
        schedule: Array,
        count: Array,
        constants: list[Array],
        precisions: Any,
        key: Array,
    ) -> Any:
        def temperature(i: Array, carry: Any) -> Any:
            (flat, weights, adapted), used = carry
            index, previous, beta, planned = schedule[i]
            log_step = jnp.where(jnp.isnan(planned), adapted, planned)
            step = jnp.exp(log_step) * jax.lax.rsqrt(precisions[0] + beta * precisions[1])
            keys = jax.random.split(jax.random.fold_in(key, index.astype(int)), RUNS)
            flat, likelihood, chance = jax.vmap(move, (0, 0, None, None, None))(
                flat, keys, beta, step, constants
            )
            adapted = log_step + 0.5 * (chance.mean() - _TARGET_ACCEPTANCE)
            weights = weights + (beta - previous) * likelihood
            return (flat, weights, adapted), used.at[i].set(log_step)

        return jax.lax.fori_loop(0, count, temperature, (state, jnp.zeros(len(schedule))))

    def log_likelihoods(draws: Array, constants: list[Array]) -> Array:
        return jax.lax.map(lambda flat: tempered(flat, 1.0, constants)[1], draws)

    return jit(log_likelihoods, device), jit(loop, device, gradient_hints(graph))
