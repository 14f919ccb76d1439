"""Print `learning_coefficient` at its defaults, averaged over data sets, beside the known value.

    python -m benchmarks.learning_coefficient

The reduced-rank models have 6 inputs, 3 to 6 hidden units and 6 outputs, and a truth of rank 3.
Linear regression is regular, so its coefficient is half its number of weights.
"""

import argparse

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import pyro_bnn as bnn

ROWS = 500
TRUTH = {"rank": 3, "truth": "random", "input_scale": 3.0, "factor_scale": 0.2, "noise": 0.1}


def linear_regression(size):
    truth = torch.randn(size, generator=torch.Generator().manual_seed(0))

    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([size]).to_event(1))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(x @ w, 1.0), obs=y)

    def simulate(n):
        x = torch.randn(n, size)
        return x, x @ truth + torch.randn(n)

    return bnn.singular.Problem(model, simulate, rlct=size / 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-sets", type=int, default=5)
    options = parser.parse_args()
    problems = {"linear, 10 weights": linear_regression(10)} | {
        f"6-{hidden}-6": bnn.singular.reduced_rank(hidden, inputs=6, outputs=6, **TRUTH)
        for hidden in range(3, 7)
    }
    print(f"{'model':20}{'λ':>6}{'mean':>8}{'s.e.':>7}{'off by':>8}  each data set")
    for name, problem in problems.items():
        values = []
        for seed in range(options.data_sets):
            x, y = problem.data(ROWS, seed=seed)
            try:
                values.append(bnn.singular.learning_coefficient(problem.model, x, y, seed=seed))
            except RuntimeError as error:
                print(f"{name}, data set {seed}: {error}")
        mean = bnn.Estimate.of_mean(np.array([each.value for each in values]))
        each = ", ".join(f"{each.value:.1f} ± {each.stderr:.1f}" for each in values)
        print(
            f"{name:20}{problem.rlct:6.1f}{mean.value:8.2f}{mean.stderr:7.2f}"
            f"{mean.value / problem.rlct - 1:+8.1%}  {each}",
            flush=True,
        )


if __name__ == "__main__":
    main()
