"""The central experiment of Wei and Lau (2023), with the true free energy beside it.

python -m benchmarks.central FOLDER           # λ_vfe and λ_vge by base and capacity
python -m benchmarks.central FOLDER --timed   # 10 sizes by 5 seeds by 2 bases, from nothing
"""

import argparse
import time
from functools import partial

import numpy as np
import optax

import pyro_bnn as bnn
from pyro_bnn.singular import Method, reduced_rank, sweep, tanh

BASES = {"Gaussian": "gaussian", "gamma": "generalized_gamma"}
ADAM = optax.adam(1e-3)


def published(pairs, width):
    return {
        f"{name}, {pairs} pairs of {width}": Method(
            partial(bnn.guides.Flow.published, base=base, pairs=pairs, width=width),
            steps=5000,
            optimizer=ADAM,
        )
        for name, base in BASES.items()
    }


def sizes(count):
    return np.geomspace(1000, 5012, count).round().astype(int)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--timed", action="store_true")
    options = parser.parse_args()
    problems = {"tanh, 15 units, zero truth": tanh(15, truth="zero")}
    started = time.perf_counter()
    if options.timed:
        result = sweep(problems, published(2, 16), sizes=sizes(10), seeds=5)
    else:
        problems["reduced rank, 2 units"] = reduced_rank(2)
        methods = published(2, 4) | published(4, 16)
        methods["collapsed"] = bnn.guides.Collapsed
        methods["true free energy"] = Method("annealing", temperatures=1000)
        result = sweep(problems, methods, sizes=sizes(6), seeds=5, folder=options.folder)
    print(result, f"\n{len(result.table)} fits in {time.perf_counter() - started:.0f} s")
    result.save(options.folder)


if __name__ == "__main__":
    main()
