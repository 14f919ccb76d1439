"""pyro-bnn at its defaults, through its public calls."""

import time
from functools import partial

import optax
import torch

import pyro_bnn as bnn
import pyro_bnn.inference.compiled_engine
import pyro_bnn.inference.convergence
import pyro_bnn.inference.potential

from . import work

MODEL, SVI, NUTS = bnn.singular.tanh(work.HIDDEN).model, bnn.svi, bnn.nuts


def _fit(**options):
    return SVI(MODEL, bnn.guides.MeanField(MODEL), *work.tanh_data(), seed=0, **options)


def _step_seconds(fit):
    """The mean time of a step between the first callback, after compiling, and the last."""
    calls = []
    fit(callback=lambda progress: calls.append((progress.step, time.perf_counter())))
    return (calls[-1][1] - calls[0][1]) / (calls[-1][0] - calls[0][0])


def tanh_step(particles):
    return _step_seconds(partial(_fit, steps=200_000 // particles, particles=particles))


def tanh_fit():
    return work.timed(lambda: _fit(steps=work.FIT_STEPS))[0]


def flow_fit(again=False):
    options = {"steps": work.FIT_STEPS, "optimizer": optax.adam(1e-3)}

    def fit(seed):
        guide = bnn.guides.Flow.published(MODEL, base="generalized_gamma")
        return SVI(MODEL, guide, *work.zero_data(seed), seed=seed, **options)

    if again:
        fit(1)
    return work.timed(lambda: fit(0))[0]


def tanh_nuts(seed):
    options = {"chains": work.CHAINS, "warmup": work.WARMUP, "draws": work.DRAWS, "seed": seed}
    seconds, fit = work.timed(lambda: NUTS(MODEL, *work.tanh_data(), **options))
    draws = fit.sample(work.CHAINS * work.DRAWS)
    return work.effective_draws(*(fit.by_chain(draws[name]) for name in "ba")) / seconds


def mlp_step():
    torch.manual_seed(0)
    model, (x, y) = bnn.BNN(work.mlp(), bnn.likelihoods.Categorical()), work.image_data()
    guide = bnn.guides.MeanField(model)
    return _step_seconds(partial(SVI, model, guide, x, y, steps=3000, batch_size=work.BATCH))
