"""Kill a fit at random moments, half of them during a save, and resume it each time.

python -m benchmarks.killed [--method compiled|eager|nuts] [--kills 20]
"""

import argparse
import multiprocessing
import random
import tempfile
import time
from pathlib import Path

import torch

import pyro_bnn as bnn

# Each fit is forked, and need not import JAX again.
import pyro_bnn.inference.compiled_engine
import pyro_bnn.inference.potential
from pyro_bnn import storage
from pyro_bnn.compile.cache import cache_compilations
from pyro_bnn.inference import checkpoint

STEPS = {"compiled": 300_000, "eager": 1500}
"""For `svi`, by its engine."""
METHODS = [*STEPS, "nuts"]
NUTS_STEPS_A_KILL = 600
"""Of the warm-up, and as many draws, so that kills fall in both."""
PROBLEM = bnn.singular.tanh(3)


def fit(method, kills, path, result):
    torch.set_num_threads(1)
    cache_compilations(result.parent)
    checkpoint.SECONDS_BETWEEN_WRITES, checkpoint._WORK_PER_WRITE = 0.02, 1
    model, (x, y) = PROBLEM.model, PROBLEM.data(200, seed=0)
    if method == "nuts":
        steps = NUTS_STEPS_A_KILL * kills
        found = bnn.nuts(model, x, y, chains=2, warmup=steps, draws=steps, checkpoint=path, seed=0)
        tensors = found.sample(2 * steps, seed=0)
    else:
        options = {"steps": STEPS[method], "batch_size": 32, "engine": method, "seed": 0}
        found = bnn.svi(model, bnn.guides.MeanField(model), x, y, checkpoint=path, **options)
        tensors = found.params | {"losses": torch.tensor(found.history["loss"].to_numpy())}
    storage.write(result, "result", 1, tensors, None)


def started(*arguments):
    process = multiprocessing.get_context("fork").Process(target=fit, args=arguments)
    process.start()
    return process


def kill_once(method, kills, path, in_a_save, rng):
    """Whether the fit was still running, and whether it left a save unfinished."""

    def written():
        return path.exists() and path.stat().st_mtime_ns

    def unfinished():
        return set(path.parent.glob(".*.partial")) - litter

    before, litter = written(), set(path.parent.glob(".*.partial"))
    process = started(method, kills, path, path.with_name("resumed"))
    while process.is_alive() and written() == before:
        time.sleep(0.005)
    time.sleep(rng.uniform(0, 1.0 if method == "nuts" else 0.15))  # NUTS saves 5 times a second.
    while in_a_save and process.is_alive() and not unfinished():
        time.sleep(0.0002)
    process.kill()
    process.join()
    storage.read(path, f"checkpoint of {'nuts' if method == 'nuts' else 'svi'}", 1)
    return process.exitcode < 0, bool(unfinished())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", choices=METHODS, action="append", help="by default, all")
    parser.add_argument("--kills", type=int, default=20)
    options, rng = parser.parse_args(), random.Random(0)
    for method in options.method or METHODS:
        with tempfile.TemporaryDirectory() as name:
            path, whole, resumed = (Path(name) / each for each in ("fit", "whole", "resumed"))
            run = method, options.kills
            started(*run, None, whole).join()
            outcomes = [kill_once(*run, path, kill % 2, rng) for kill in range(options.kills)]
            started(*run, path, resumed).join()
            results = [storage.read(each, "result", 1)[0] for each in (whole, resumed)]
            torch.testing.assert_close(*results, rtol=0, atol=0)
            kills, in_saves = map(sum, zip(*outcomes, strict=True))
            print(f"{method}: {kills} kills, {in_saves} during a save; the results are identical")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
