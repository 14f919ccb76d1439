"""Hand-written NumPyro: no progress bar, the whole loop compiled, a host device for each chain."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import infer

from . import work

SHAPES = {"b": (1, work.HIDDEN), "a": (work.HIDDEN, 1)}


def model(x, y):
    b, a = (numpyro.sample(n, dist.Normal().expand(s).to_event(2)) for n, s in SHAPES.items())
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Normal(jnp.tanh(x @ b) @ a, 1.0).to_event(1), obs=y)


def guide(x, y):
    for name, shape in SHAPES.items():
        loc = numpyro.param(f"{name}_loc", 0.3 * np.random.default_rng(0).normal(size=shape))
        log_scale = numpyro.param(f"{name}_log_scale", np.full(shape, -4.0))
        numpyro.sample(name, dist.Normal(loc, jnp.exp(log_scale)).to_event(2))


def _svi(loss, particles):
    return infer.SVI(model, guide, numpyro.optim.Adam(0.02), getattr(infer, loss)(particles))


def tanh_step(particles, loss):
    svi, data, steps = _svi(loss, particles), work.tanh_data(), 20_000 // particles
    state = svi.init(jax.random.key(0), *data)
    loop = jax.jit(
        lambda s, *data: jax.lax.scan(lambda s, _: svi.update(s, *data), s, length=steps)
    )
    return work.step_seconds(lambda _: jax.block_until_ready(loop(state, *data)), steps)


def tanh_fit(loss):
    def fit():
        svi = _svi(loss, 1)
        result = svi.run(jax.random.key(0), work.FIT_STEPS, *work.tanh_data(), progress_bar=False)
        return jax.block_until_ready(result)

    return work.timed(fit)[0]


def tanh_nuts(seed, chain_method):
    numpyro.set_host_device_count(work.CHAINS)
    numpyro.enable_x64()
    mcmc = infer.MCMC(
        infer.NUTS(model),
        num_warmup=work.WARMUP,
        num_samples=work.DRAWS,
        num_chains=work.CHAINS,
        chain_method=chain_method,
        progress_bar=False,
    )

    def sample():
        mcmc.run(jax.random.key(seed), *work.tanh_data(np.float64))
        return jax.block_until_ready(mcmc.get_samples(group_by_chain=True))

    seconds, draws = work.timed(sample)
    return work.effective_draws(draws["b"], draws["a"]) / seconds
