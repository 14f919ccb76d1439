"""The work that every contender is given, and how it is timed."""

import time
from itertools import pairwise

import numpy as np

ROWS, HIDDEN = 1000, 15
FIT_STEPS = 5000
CHAINS, WARMUP, DRAWS = 4, 500, 1000
WIDTHS, BATCH, IMAGES = (784, 400, 400, 10), 128, 12_800


def tanh_data(dtype=np.float32):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (ROWS, 1))
    y = np.tanh(x @ rng.normal(size=(1, HIDDEN))) @ rng.normal(size=(HIDDEN, 1))
    return x.astype(dtype), (y + rng.normal(size=y.shape)).astype(dtype)


def zero_data(seed=0):
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(-1, 1, (ROWS, 1)), rng.normal(size=(ROWS, 1))
    return x.astype(np.float32), y.astype(np.float32)


def image_data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(IMAGES, WIDTHS[0])).astype(np.float32)
    return x, (x @ rng.normal(size=(WIDTHS[0], WIDTHS[-1]))).argmax(1)


def mlp(linear=None):
    from torch import nn

    layers = [(linear or nn.Linear)(*pair) for pair in pairwise(WIDTHS)]
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


def image_batches():
    import torch

    x, y = map(torch.from_numpy, image_data())
    while True:
        for rows in torch.randperm(IMAGES).split(BATCH):
            yield x[rows], y[rows]


def timed(function):
    """The seconds that `function` takes, and its result."""
    started = time.perf_counter()
    result = function()
    return time.perf_counter() - started, result


def step_seconds(run, steps):
    """The median time of a step over five calls of `run(steps)`, after one to warm up."""
    run(steps)
    return float(np.median([timed(lambda: run(steps))[0] for _ in range(5)])) / steps


def repeated(step):
    def run(steps):
        for _ in range(steps):
            step()

    return run


def as_tree(groups):
    """ArviZ's tree, from groups of arrays with their draws first."""
    from arviz_base import from_dict

    return from_dict({g: {n: np.asarray(v)[None] for n, v in d.items()} for g, d in groups.items()})


def effective_draws(b, a):
    """The bulk effective sample size of the log likelihood, for draws shaped (chain, draw, ...)."""
    from arviz_stats.base import array_stats

    x, y = tanh_data(np.float64)
    chains = zip(np.asarray(b), np.asarray(a), strict=True)
    errors = [((np.tanh(x @ first) @ second - y) ** 2).sum((1, 2)) for first, second in chains]
    return float(array_stats.ess(np.stack(errors)))
