"""Kill a fit at random moments, half of them during a save, and resume it each time.

python -m benchmarks.killed
"""

import multiprocessing
import random
import tempfile
import time
from pathlib import Path

import torch

import pyro_bnn as bnn
import pyro_bnn.inference.compiled_engine  # Each fit is forked, and need not import JAX again.
from pyro_bnn import storage
from pyro_bnn.compile.cache import cache_compilations
from pyro_bnn.inference import checkpoint

KILLS = 20
STEPS = {"compiled": 300_000, "eager": 1500}
PROBLEM = bnn.singular.tanh(3)


def fit(engine, path, result):
    torch.set_num_threads(1)
    cache_compilations(result.parent)
    checkpoint.SECONDS_BETWEEN_WRITES, checkpoint._WORK_PER_WRITE = 0.02, 1
    model, (x, y) = PROBLEM.model, PROBLEM.data(200, seed=0)
    options = {"steps": STEPS[engine], "batch_size": 32, "engine": engine, "seed": 0}
    found = bnn.svi(model, bnn.guides.MeanField(model), x, y, checkpoint=path, **options)
    losses = torch.tensor(found.history["loss"].to_numpy())
    storage.write(result, "result", 1, found.params | {"losses": losses}, None)


def started(*arguments):
    process = multiprocessing.get_context("fork").Process(target=fit, args=arguments)
    process.start()
    return process


def kill_once(engine, path, in_a_save, rng):
    """Whether the fit was still running, and whether it left a save unfinished."""

    def written():
        return path.exists() and path.stat().st_mtime_ns

    def unfinished():
        return set(path.parent.glob(".*.partial")) - litter

    before, litter = written(), set(path.parent.glob(".*.partial"))
    process = started(engine, path, path.with_name("resumed"))
    while process.is_alive() and written() == before:
        time.sleep(0.005)
    time.sleep(rng.uniform(0, 0.15))
    while in_a_save and process.is_alive() and not unfinished():
        time.sleep(0.0002)
    process.kill()
    process.join()
    storage.read(path, "checkpoint of svi", 1)
    return process.exitcode < 0, bool(unfinished())


def main():
    rng = random.Random(0)
    for engine in STEPS:
        with tempfile.TemporaryDirectory() as name:
            path, whole, resumed = (Path(name) / each for each in ("fit", "whole", "resumed"))
            started(engine, None, whole).join()
            outcomes = [kill_once(engine, path, kill % 2, rng) for kill in range(KILLS)]
            started(engine, path, resumed).join()
            results = [storage.read(each, "result", 1)[0] for each in (whole, resumed)]
            torch.testing.assert_close(*results, rtol=0, atol=0)
            kills, in_saves = map(sum, zip(*outcomes, strict=True))
            print(f"{engine}: {kills} kills, {in_saves} during a save; the results are identical")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
