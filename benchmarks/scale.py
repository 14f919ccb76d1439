"""How time and memory grow with the rows, the weights and the draws; tables for docs/speed.md."""

import argparse
import gc
import time
from functools import partial

import torch

import pyro_bnn as bnn
import pyro_bnn.diagnostics.comparison
import pyro_bnn.inference.compiled_engine
import pyro_bnn.posterior.export

from .forked import forked
from .prediction.networks import mlp
from .prediction.report import duration, header, row

INPUTS, BATCH, STEPS = 8, 256, 2000
BASE = {"rows": 10_000, "width": 50, "draws": 100}
ON_A_MILLION = "svi", "predict", "single_pass", "interval", "log_prob"
JOBS = [*ON_A_MILLION, "free_energy", "to_arviz", "compare", "laplace"]
WITHOUT_DRAWS = "svi", "single_pass", "laplace"


def prepare(job, rows, width, draws, device):
    """The call to time."""
    torch.manual_seed(0)
    x = torch.randn(rows, INPUTS).to(device)
    y = x[:, :1].sin() + 0.3 * torch.randn(rows, 1).to(device)
    model = bnn.BNN(mlp(INPUTS, width, 1).to(device), bnn.likelihoods.Gaussian(0.3))
    svi = partial(bnn.svi, model, bnn.guides.MeanField(model), x, y, batch_size=BATCH, seed=0)
    if job == "svi":
        return partial(svi, steps=STEPS)
    if job == "laplace":
        return partial(bnn.laplace, model, x, y)
    fit, options = svi(steps=1, engine="eager"), {"draws": draws, "seed": 0}
    if job == "predict":
        return partial(fit.predict, x, **options)
    if job == "single_pass":
        return lambda: fit.predict(x, method="single_pass").mean
    if job == "interval":
        return fit.predict(x, **options).interval
    if job == "log_prob":
        return partial(fit.log_prob, x, y, **options)
    if job == "compare":
        return partial(bnn.compare, {"guide": fit}, test=(x, y), **options)
    return partial(getattr(fit, job), **options)


def measure(job, sizes, device, clock):
    call = prepare(job, **BASE | sizes, device=device)
    started = clock()
    call()
    if device != "cpu":
        torch.accelerator.synchronize()
    return {"seconds": clock() - started}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cpu-time", action="store_true", help="for one core of a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    gc.freeze()

    def cell(job, sizes):
        found = forked(measure, job, sizes, options.device, clock)
        return f"{duration(found['seconds'])}, {found['megabytes']:.0f} MB"

    header("job", "base", "10x rows", "10x weights", "10x draws", "1,000,000 rows")
    for job in options.jobs:
        names = [name for name in BASE if name != "draws" or job not in WITHOUT_DRAWS]
        cells = [cell(job, sizes) for sizes in [{}, *({n: 10 * BASE[n]} for n in names)]]
        cells += [""] * (4 - len(cells))
        row(job, *cells, cell(job, {"rows": 1_000_000}) if job in ON_A_MILLION else "")


if __name__ == "__main__":
    main()
