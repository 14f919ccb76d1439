"""Stock Pyro: validation off, hand-written guides, its JIT, vectorised particles, fused Adam."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import torch
import torch._dynamo  # torch's optimisers import this on first use.
from pyro import infer

from . import work

pyro.enable_validation(False)
SHAPES = {"b": (1, work.HIDDEN), "a": (work.HIDDEN, 1)}


def model(x, y):
    b, a = (
        pyro.sample(name, dist.Normal(x.new_zeros(shape), 1.0).to_event(2))
        for name, shape in SHAPES.items()
    )
    if b.dim() > 2:  # Particles come with an axis for the plate.
        b, a = b.squeeze(-3), a.squeeze(-3)
    with pyro.plate("data", work.ROWS):
        pyro.sample("y", dist.Normal(torch.tanh(x @ b) @ a, 1.0).to_event(1), obs=y)


def _mean_field(starts):
    def guide(*data):
        for name, start in starts.items():
            loc = pyro.param(f"{name}_loc", start)
            log_scale = pyro.param(f"{name}_log_scale", lambda s=start: torch.full_like(s, -4.0))
            pyro.sample(name, dist.Normal(loc, log_scale.exp()).to_event())

    return guide


def _svi(model, starts, loss, particles=1):
    options = {"max_plate_nesting": 1, "vectorize_particles": True, "ignore_jit_warnings": True}
    optimizer = pyro.optim.Adam({"lr": 1e-3, "fused": True})
    return infer.SVI(
        model, _mean_field(starts), optimizer, getattr(infer, loss)(particles, **options)
    )


def _tanh_steps(particles, threads):
    torch.set_num_threads(threads)
    starts = {name: 0.3 * torch.randn(shape) for name, shape in SHAPES.items()}
    svi = _svi(model, starts, "JitTrace_ELBO", particles)
    x, y = map(torch.from_numpy, work.tanh_data())
    return work.repeated(lambda: svi.step(x, y))


def tanh_step(particles, threads):
    return work.step_seconds(_tanh_steps(particles, threads), 500)


def tanh_fit(threads):
    return work.timed(lambda: _tanh_steps(1, threads)(work.FIT_STEPS))[0]


def flow_fit(loss, threads):
    from pyro_bnn.guides import Flow

    torch.set_num_threads(threads)
    x, y = map(torch.from_numpy, work.zero_data())
    guide = Flow.published(model, base="generalized_gamma")
    guide(x, y)
    options = {"max_plate_nesting": 1, "vectorize_particles": True, "ignore_jit_warnings": True}
    optimizer = pyro.optim.Adam({"lr": 1e-3, "fused": True})
    svi = infer.SVI(model, guide, optimizer, getattr(infer, loss)(guide.particles, **options))
    return work.timed(lambda: [svi.step(x, y) for _ in range(work.FIT_STEPS)])[0]


def _chain(seed):
    torch.set_num_threads(1)
    pyro.set_rng_seed(seed)
    kernel = infer.NUTS(model, jit_compile=True, ignore_jit_warnings=True)
    mcmc = infer.MCMC(kernel, work.DRAWS, work.WARMUP, disable_progbar=True)
    mcmc.run(*map(torch.from_numpy, work.tanh_data(np.float64)))
    return [mcmc.get_samples()[name].numpy() for name in SHAPES]


def tanh_nuts():
    """Pyro's own pool leaves a core free, so this one runs the chains."""
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("fork")) as pool:
        seconds, chains = work.timed(lambda: list(pool.map(_chain, range(work.CHAINS))))
    return work.effective_draws(*zip(*chains, strict=True)) / seconds


def mlp_step(loss):
    net, batches = work.mlp(), work.image_batches()
    starts = {name: value.detach() for name, value in net.named_parameters()}

    def classifier(x, y):
        weights = {}
        for name, start in starts.items():
            prior = dist.Normal(0.0, start.shape[1] ** -0.5 if start.dim() == 2 else 1.0)
            weights[name] = pyro.sample(name, prior.expand(start.shape).to_event())
        for layer in "024":
            x = torch.nn.functional.linear(x, weights[f"{layer}.weight"], weights[f"{layer}.bias"])
            x = x if layer == "4" else x.relu()
        with pyro.plate("data", work.BATCH), pyro.poutine.scale(scale=work.IMAGES / work.BATCH):
            pyro.sample("y", dist.Categorical(logits=x), obs=y)

    svi = _svi(classifier, starts, loss)
    return work.step_seconds(work.repeated(lambda: svi.step(*next(batches))), 100)
