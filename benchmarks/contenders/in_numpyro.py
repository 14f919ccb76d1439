"""Hand-written NumPyro: no progress bar, the whole loop compiled, a host device for each chain."""

from itertools import cycle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers, infer
from numpyro.infer import autoguide

from . import jax_networks, tasks, work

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


def _arrays(task, tensors):
    device = jax.devices(task.device.partition(":")[0])[0]
    jax.config.update("jax_default_device", device)
    jax.config.update("jax_default_matmul_precision", "highest")
    return jax.tree.map(lambda tensor: jnp.asarray(tensor.numpy(force=True)), tensors)


def _program(task, scale=1.0):
    """The model, a mean-field guide, and the weights that it starts at."""
    starts = _arrays(task, dict(task.network().named_parameters()))

    def network(x, y):
        weights = {
            name: numpyro.sample(name, dist.Normal().expand(start.shape).to_event())
            for name, start in starts.items()
        }
        out = getattr(jax_networks, task.name)(weights, x)
        noise = dist.Categorical(logits=out) if task.classes else dist.Normal(out).to_event(1)
        with numpyro.plate("data", len(x)), handlers.scale(scale=scale):
            numpyro.sample("y", noise, obs=y)

    def mean_field(x, y):
        for name, start in starts.items():
            loc = numpyro.param(f"{name}_loc", start)
            log_scale = numpyro.param(f"{name}_log_scale", np.full(start.shape, -4, np.float32))
            numpyro.sample(name, dist.Normal(loc, jnp.exp(log_scale)).to_event())

    return network, mean_field, starts


def svi(task, guide, loss, stepwise=False):
    """`stepwise` leaves the loop to Python, since XLA convolves slowly inside one."""
    network, made, _ = _program(task, task.rows / task.batch)
    elbo = getattr(infer, loss)(tasks.make_guide(guide, network, task)[1])
    made = made if guide == "mean-field" else autoguide.AutoMultivariateNormal(network)
    fit = infer.SVI(network, made, numpyro.optim.Adam(1e-3), elbo)
    x, y = (a.reshape(-1, task.batch, *a.shape[1:]) for a in _arrays(task, task.data()))
    init = jax.jit(fit.init) if guide == "mean-field" else fit.init
    state = [init(jax.random.key(0), x[0], y[0])]
    update, batches = jax.jit(fit.update), cycle(zip(x, y, strict=True))

    @jax.jit
    def loop(state, x, y, steps):
        def step(i, carry):
            return fit.update(carry[0], x[i % len(x)], y[i % len(x)])

        return jax.lax.fori_loop(0, steps, step, (state, jnp.zeros(())))

    def run(steps):
        if stepwise:
            for _ in range(steps):
                state[0] = update(state[0], *next(batches))[0]
        else:
            state[0] = loop(state[0], x, y, steps)[0]
        jax.block_until_ready(state)

    return run


def nuts(task):
    numpyro.enable_x64()
    task = task.for_nuts()
    (network, _, starts), data = _program(task), _arrays(task, task.data(task.batch))
    options = {"max_tree_depth": tasks.LEAPFROG_DEPTH, "step_size": tasks.LEAPFROG_SIZE}
    options |= {"adapt_step_size": False, "adapt_mass_matrix": False}
    kernel = infer.NUTS(network, init_strategy=infer.init_to_value(values=starts), **options)
    state = [jax.jit(lambda *data: kernel.init(jax.random.key(0), 0, None, data, {}))(*data)]

    @jax.jit
    def loop(state, data, draws):
        def step(_, carry):
            state = kernel.sample(carry[0], data, {})
            return state, carry[1] + state.num_steps

        return jax.lax.fori_loop(0, draws, step, (state, 0))

    def run(draws):
        state[0], leapfrogs = loop(state[0], data, draws)
        return int(leapfrogs)

    return run


def _over_draws(task, vectorised, read, finish):
    """One compiled call. `read` takes a key and the traces of the guide and the model."""
    (network, guide, _), data = _program(task), _arrays(task, task.data())
    sites = handlers.trace(handlers.seed(guide, 0)).get_trace(*data)
    params = {n: jnp.asarray(s["value"]) for n, s in sites.items() if s["type"] == "param"}

    @jax.jit
    def call(params, data, key):
        def one(key):
            key, other = jax.random.split(key)
            fitted = handlers.substitute(handlers.seed(guide, key), params)
            drawn = handlers.trace(fitted).get_trace(*data)
            scored = handlers.trace(handlers.replay(network, drawn)).get_trace(*data)
            return read(other, drawn, scored)

        keys = jax.random.split(key, task.draws)
        return finish(jax.vmap(one)(keys) if vectorised else jax.lax.map(one, keys), data, key)

    return lambda: jax.block_until_ready(call(params, data, jax.random.key(0)))


def _log_density(trace):
    sites = (site for site in trace.values() if site["type"] == "sample")
    return sum(site["fn"].log_prob(site["value"]).sum() for site in sites)


def predict(task, vectorised):
    def read(key, drawn, scored):
        return scored["y"]["fn"].probs if task.classes else scored["y"]["fn"].mean

    return work.repeated(_over_draws(task, vectorised, read, lambda m, *_: (m.mean(0), m.var(0))))


def free_energy(task, vectorised):
    def read(key, drawn, scored):
        return _log_density(drawn) - _log_density(scored)

    return work.repeated(_over_draws(task, vectorised, read, lambda terms, *_: terms.mean()))


def to_arviz(task, vectorised):
    """The groups that ours makes."""
    network, _, starts = _program(task)

    def read(key, drawn, scored):
        site = scored["y"]
        return {
            "posterior": {name: drawn[name]["value"] for name in starts},
            "posterior_predictive": {"y": site["fn"].sample(key)},
            "log_likelihood": {"y": site["fn"].log_prob(site["value"])},
            "sample_stats": {"log_weight": _log_density(scored) - _log_density(drawn)},
        }

    def finish(groups, data, key):
        predictive = infer.Predictive(
            network, num_samples=min(task.draws, 500), parallel=vectorised
        )
        prior = predictive(key, data[0], None)
        return groups | {"prior_predictive": {"y": prior.pop("y")}, "prior": prior}

    call = _over_draws(task, vectorised, read, finish)
    return work.repeated(lambda: work.as_tree(call()))
