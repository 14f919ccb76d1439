"""pyro-bnn at its defaults, through its public calls, or one layer below to time a few steps."""

import itertools
import time
from contextlib import suppress
from functools import partial
from unittest import mock

import optax
import torch

import pyro_bnn as bnn
import pyro_bnn.inference.compiled_engine
import pyro_bnn.inference.convergence
import pyro_bnn.inference.potential
from pyro_bnn.inference.chains import Chains
from pyro_bnn.inference.planning import plan_fit

from . import tasks, work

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


def lifted(task):
    likelihood = bnn.likelihoods.Categorical() if task.classes else bnn.likelihoods.Gaussian(1.0)
    return bnn.BNN(task.network(), likelihood, prior=bnn.priors.Normal(1.0))


def svi(task, guide):
    """The loop of `svi`, which we step ourselves."""
    model = lifted(task)
    made, particles = tasks.make_guide(guide, model, task)
    options = {"steps": 10**8, "batch_size": None if made.needs_all_rows else task.batch}
    fit = plan_fit(model, made, *task.data(), particles=particles, lr=1e-3, seed=0, **options)
    fit.start()

    def run(steps):
        end = fit.step + steps
        while fit.step < end:
            fit.advance(end - fit.step)

    return run


def nuts(task):
    """A chain of `nuts`, taken from it just before it would run."""
    options = {"max_tree_depth": tasks.LEAPFROG_DEPTH, "seed": 0}
    options |= {"chains": 1, "warmup": 12, "draws": 10**8, "init": task.network().state_dict()}
    with (
        mock.patch("pyro_bnn.capacity.capacity", return_value=float("inf")),  # It keeps few draws.
        mock.patch.object(Chains, "run", autospec=True, side_effect=StopIteration) as started,
        suppress(StopIteration),
    ):
        NUTS(lifted(task), *task.data(task.batch), **options)
    (chain,) = started.call_args.args[0].chains
    while chain.reached.step < options["warmup"]:
        chain.advance(options["warmup"])

    def run(draws):
        end, before = chain.reached.step + draws, len(chain.reached.kept)
        while chain.reached.step < end:
            chain.advance(end - chain.reached.step)
        return sum(int(kept["n_steps"].sum()) for kept in chain.reached.kept[before:])

    return run


def _posterior(task, guide="mean-field"):
    model = lifted(task)
    made = tasks.make_guide(guide, model, task)[0]
    return SVI(model, made, *task.data(), steps=1, engine="eager", seed=0)


def _seeded(call):
    """A new seed each time, so that no result is remembered."""
    seeds = itertools.count()
    return work.repeated(lambda: call(seed=next(seeds)))


def laplace(task):
    return _seeded(partial(bnn.laplace, lifted(task), *task.data()))


def predict(task):
    return _seeded(partial(_posterior(task).predict, task.data()[0], draws=task.draws))


def single_pass(task):
    posterior, x = _posterior(task), task.data()[0]
    return work.repeated(lambda: posterior.predict(x, method="single_pass").mean)


def free_energy(task):
    return _seeded(partial(_posterior(task).free_energy, draws=task.draws))


def to_arviz(task):
    return _seeded(partial(_posterior(task).to_arviz, draws=task.draws))


def compare(task):
    fits = {name: _posterior(task, name) for name in ("mean-field", "per-unit")}
    return _seeded(partial(bnn.compare, fits, test=task.data(), draws=task.draws))
