"""Fit each guide at its defaults to the 16 settings of Wei and Lau (2023), beside their figures.

    python -m benchmarks.published DATA [--setting tanh_15] [--method collapsed]

DATA is a folder with `singular/PROBLEM_HIDDEN_n1000.npz`, `published.csv` and `reference.csv`.
"""

import argparse
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import pyro_bnn as bnn

GUIDES = {
    "mean-field": bnn.guides.MeanField,
    "gaussian": partial(bnn.guides.Flow, base="gaussian"),
    "gamma": partial(bnn.guides.Flow, base="generalized_gamma"),
    "collapsed": bnn.guides.Collapsed,
}
TEST_ROWS = 5000
LINE = (
    "  {method:11} VFE {vfe:8.2f} ± {vfe_se:.2f}  error {error:7.5f} ± {error_se:.5f}  "
    "{steps} steps{converged} in {fit_seconds:.0f} s, scored in {score_seconds:.0f} s"
)


class Setting:
    def __init__(self, folder, problem, hidden):
        saved = np.load(folder / f"{problem}_{hidden}_n1000.npz")
        self.x, self.y, self.w_in, self.w_out = (
            torch.tensor(saved[name]).float() for name in ("x", "y", "w_in", "w_out")
        )
        self.true_nll = float(saved["true_nll"])
        self.activation = {"reduced_rank": torch.clone, "relu": torch.relu}.get(problem, torch.tanh)
        generator = torch.Generator().manual_seed(0)
        draw = partial(torch.randn, generator=generator)
        uniform = torch.rand(TEST_ROWS, 1, generator=generator) * 2 - 1
        self.test_x = uniform if "tanh" in problem else draw(TEST_ROWS, self.x.shape[1])
        truth = self.likelihood(self.test_x, self.w_in, self.w_out)
        self.test_y = truth.mean + draw(truth.mean.shape)
        self.true_log_prob = truth.log_prob(self.test_y)

    def likelihood(self, x, b, a):
        return dist.Normal(self.activation(x @ b) @ a, 1.0).to_event(1)

    def model(self, x, y=None):
        b = pyro.sample("b", dist.Normal(0.0, 1.0).expand(self.w_in.shape).to_event(2))
        a = pyro.sample("a", dist.Normal(0.0, 1.0).expand(self.w_out.shape).to_event(2))
        with pyro.plate("data", len(x)):
            pyro.sample("y", self.likelihood(x, b, a), obs=y)

    def score(self, method):
        started = time.perf_counter()
        if method == "nuts":
            fit = bnn.nuts(self.model, self.x, self.y, chains=2, warmup=200, draws=200, seed=0)
        else:
            fit = bnn.svi(self.model, GUIDES[method](self.model), self.x, self.y, seed=0)
        fitted = time.perf_counter()
        energy = fit.free_energy(seed=0)
        if energy.stderr > 2 and method != "nuts":
            energy = fit.free_energy(draws=8000, seed=1)
        log_prob = fit.log_prob(self.test_x, self.test_y, seed=0)
        error = bnn.Estimate.of_divergence(self.true_log_prob - log_prob)
        return {
            "vfe": energy.value - self.true_nll,
            "vfe_se": energy.stderr,
            "error": error.value,
            "error_se": error.stderr,
            "converged": "" if fit.diagnostics.converged else " (not converged)",
            "steps": fit.diagnostics.steps,
            "fit_seconds": fitted - started,
            "score_seconds": time.perf_counter() - fitted,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--setting", action="append")
    parser.add_argument("--method", action="append", choices=[*GUIDES, "nuts"])
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*NOT CONVERGED")
    folder = options.data / "singular"
    known = pd.read_csv(folder / "published.csv").merge(pd.read_csv(folder / "reference.csv"))
    for row in known.itertuples():
        name = f"{row.problem}_{row.hidden}"
        if options.setting and name not in options.setting:
            continue
        print(
            f"{name}: reference {row.free_energy} ({row.method}); published VFE "
            f"{row.gaussian_base_vfe} Gaussian, {row.gamma_base_vfe} gamma; error {row.best_vge}"
        )
        setting = Setting(folder, row.problem, row.hidden)
        for method in options.method or GUIDES:
            print(LINE.format(method=method, **setting.score(method)), flush=True)


if __name__ == "__main__":
    main()
