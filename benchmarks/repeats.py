"""What a fit costs when it is repeated or its data grow, in seconds of CPU time.

python -m benchmarks.repeats refits MeanField    50 warm refits that each add a row
python -m benchmarks.repeats cache FOLDER        svi and nuts; run it twice on one folder
python -m benchmarks.repeats rows 1000000        5,000 minibatch steps on so many rows
"""

import importlib
import resource
import sys
import time
import warnings

import jax
import numpy as np
import torch
from torch import nn

import pyro_bnn as bnn
import pyro_bnn.inference.compiled_engine
from pyro_bnn.compile.cache import cache_compilations

EVENTS = []


def measure(function, *args, **kwargs):
    EVENTS.clear()
    started = time.process_time()
    result = function(*args, **kwargs)
    return time.process_time() - started, result


def regression(rows, inputs):
    torch.manual_seed(0)
    x = torch.randn(rows, inputs)
    y = x[:, 0].sin() + x[:, 1].square() / 2 + 0.05 * torch.randn(rows)
    net = nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, 1))
    return bnn.BNN(net, bnn.likelihoods.Gaussian()), x, y


def refits(guide):
    model, x, y = regression(250, 2)

    def fit(rows, init=None):
        made = getattr(bnn.guides, guide)(model)
        return measure(bnn.svi, model, made, x[:rows], y[:rows], init=init, seed=rows)

    def describe(posterior):
        return f"{posterior.diagnostics.steps} steps, free energy {posterior.free_energy(seed=0)}"

    posterior, seconds, steps, compiling = fit(200)[1], [], [], 0
    for rows in range(201, 251):
        taken, posterior = fit(rows, posterior)
        compiling += any("backend_compile" in event for event in EVENTS)
        seconds.append(taken)
        steps.append(posterior.diagnostics.steps)
    print(f"50 refits: {sum(seconds):.1f} s, {compiling} of them compiled")
    print(f"the median refit: {np.median(seconds):.2f} s, {np.median(steps):.0f} steps")
    print(f"the last refit: {describe(posterior)}")
    taken, cold = fit(250)
    print(f"a cold fit of the same rows: {taken:.1f} s, {describe(cold)}")


def cache(folder):
    importlib.import_module("pyro_bnn.inference.convergence")  # So that ArviZ is not counted.
    importlib.import_module("pyro_bnn.inference.potential")
    warnings.filterwarnings("ignore", ".*NOT CONVERGED")
    cache_compilations(folder)
    problem = bnn.singular.tanh(3)
    model, data = problem.model, problem.data(200, seed=0)
    runs = {
        "svi": lambda: bnn.svi(model, bnn.guides.MeanField(model), *data, seed=0),
        "nuts": lambda: bnn.nuts(model, *data, warmup=100, draws=100, seed=0),
    }
    for name, run in runs.items():
        seconds = measure(run)[0]
        hits, misses = (
            EVENTS.count(f"/jax/compilation_cache/cache_{n}") for n in ("hits", "misses")
        )
        print(f"{name}: {seconds:.2f} s, {hits} programs read, {misses} written")


def rows(count):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    model, x, y = regression(int(count), 20)

    def fit(x, y):
        guide = bnn.guides.MeanField(model)
        return measure(bnn.svi, model, guide, x, y, batch_size=256, steps=5000, seed=0)[0]

    fit(x[:1000], y[:1000])  # So that starting JAX is not counted.
    before, seconds, size = peak(), fit(x, y), (x.nbytes + y.nbytes) / 2**20
    print(
        f"{seconds:.1f} s, and {peak() - before:.0f} MB more at the peak, for {size:.0f} MB of data"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    jax.monitoring.register_event_listener(lambda event, **_: EVENTS.append(event))
    jax.monitoring.register_event_duration_secs_listener(lambda e, *_, **__: EVENTS.append(e))
    {"refits": refits, "cache": cache, "rows": rows}[sys.argv[1]](sys.argv[2])
