"""Score the command's model and settings on the standard splits of a UCI regression set.

    python -m benchmarks.uci DATA concrete --splits 3

DATA is a folder with `uci/NAME.csv`, whose last column is the target, and `uci/NAME_test_rows.txt`,
whose line i lists the test rows of split i (Hernández-Lobato and Adams, 2015).
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_bnn.cli import HIDDEN
from pyro_bnn.cli.jobs import Job
from pyro_bnn.cli.methods import run_comparison
from pyro_bnn.cli.network import table_model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("name")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--method", action="append", default=[])
    options = parser.parse_args()
    rows = pd.read_csv(options.data / "uci" / f"{options.name}.csv").to_numpy(float)
    lines = (options.data / "uci" / f"{options.name}_test_rows.txt").read_text().splitlines()
    tables = []
    for split, line in enumerate(lines[: options.splits]):
        held_out = np.isin(np.arange(len(rows)), np.array(line.replace(",", " ").split(), int))
        train, test = ((part[:, :-1], part[:, -1]) for part in (rows[~held_out], rows[held_out]))
        model = partial(table_model, *train, None, HIDDEN, split)
        job = Job(model(), train, test, point_model=model(fixed_prior=True))
        comparison = run_comparison(job, options.method, split)
        print(f"split {split}\n{comparison}\n", flush=True)
        tables.append(comparison.table[["test_log_density", "rmse", "coverage", "seconds"]])
    print(pd.concat(tables).groupby(level=0, sort=False).agg(["mean", "sem"]).round(3).to_string())


if __name__ == "__main__":
    main()
