"""pyro-bnn at its defaults, through its public calls. A step's time includes each call's set-up."""

import torch

import pyro_bnn as bnn
import pyro_bnn.inference.compiled_engine
import pyro_bnn.inference.convergence
import pyro_bnn.inference.potential  # noqa: F401

from . import work

MODEL, SVI, NUTS = bnn.singular.tanh(work.HIDDEN).model, bnn.svi, bnn.nuts


def _fit(steps, particles=1):
    guide = bnn.guides.MeanField(MODEL)
    return SVI(MODEL, guide, *work.tanh_data(), steps=steps, particles=particles, seed=0)


def tanh_step(particles):
    return work.step_seconds(lambda steps: _fit(steps, particles), 100_000 // particles)


def tanh_fit():
    return work.timed(lambda: _fit(work.FIT_STEPS))[0]


def tanh_nuts(seed):
    options = {"chains": work.CHAINS, "warmup": work.WARMUP, "draws": work.DRAWS, "seed": seed}
    seconds, fit = work.timed(lambda: NUTS(MODEL, *work.tanh_data(), **options))
    draws = fit.sample(work.CHAINS * work.DRAWS)
    return work.effective_draws(*(fit.by_chain(draws[name]) for name in "ba")) / seconds


def mlp_step():
    torch.manual_seed(0)
    model, (x, y) = bnn.BNN(work.mlp(), bnn.likelihoods.Categorical()), work.image_data()
    guide = bnn.guides.MeanField(model)
    return work.step_seconds(
        lambda steps: SVI(model, guide, x, y, steps=steps, batch_size=work.BATCH, seed=0), 2000
    )
