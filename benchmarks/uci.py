"""Score the command's model and settings on the standard splits of the UCI regression sets.

    python -m benchmarks.uci DATA [--name concrete] [--method collapsed] [--splits 20]

DATA is a folder with `uci/NAME.csv`, whose last column is the target, and `uci/NAME_test_rows.txt`,
whose line i lists the test rows of split i (Hernández-Lobato and Adams, 2015). scikit-learn's
bundled tables can be named too; split i of those holds out every fifth row of a shuffle.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets

from pyro_bnn.cli.jobs import TableJob
from pyro_bnn.cli.options import HIDDEN, METHODS, Settings
from pyro_bnn.cli.table_methods import TablePlan

UCI = ["concrete", "energy", "yacht", "power"]
BUNDLED = {"diabetes": None, "wine": 3, "breast_cancer": 2, "digits": 10}
"""The number of classes of each."""
DIGITS = {"log_density": 2, "rmse": 2, "coverage": 3, "accuracy": 3, "seconds": 1}


def split_of(folder, name, split, validation):
    """The rows to fit and those to score. With `validation`, the test rows are in neither."""
    if name in BUNDLED:
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        held = np.random.default_rng(0).permutation(len(y))[split::5]
    else:
        rows = pd.read_csv(folder / "uci" / f"{name}.csv").to_numpy(float)
        x, y = rows[:, :-1], rows[:, -1]
        line = (folder / "uci" / f"{name}_test_rows.txt").read_text().splitlines()[split]
        held = np.array(line.replace(",", " ").split(), int)
    rest = np.delete(np.arange(len(y)), held)
    if validation:
        held, rest = np.split(np.random.default_rng(split).permutation(rest), [len(rest) // 7])
    return (x[rest], y[rest]), (x[held], y[held])


def score(name, method, split, train, test):
    classes, (x, y) = BUNDLED.get(name), test
    plan = TablePlan(TableJob.of(train, test, classes, HIDDEN, split), Settings(seed=split))
    started = time.perf_counter()
    fit = plan.fit(method)
    seconds = time.perf_counter() - started
    prediction = fit.predict(x, seed=0)
    found = {"log_density": prediction.log_prob(y).mean(), "seconds": seconds}
    if classes:
        found["accuracy"] = np.mean(prediction.probs.argmax(-1).numpy() == y)
    else:
        mean, low, high = (t.numpy().ravel() for t in (prediction.mean, *prediction.interval(0.9)))
        found["rmse"] = np.sqrt(np.mean((mean - y) ** 2))
        found["coverage"] = np.mean((low <= y) & (y <= high))
    found["converged"] = fit.diagnostics.converged is not False
    return {key: float(value) for key, value in found.items()}


def as_markdown(cells):
    frame = pd.DataFrame(cells)
    columns = [column for column in DIGITS if column in frame]
    lines = [["data", "method", "splits", *columns, "slowest"], ["---"] * (len(columns) + 4)]
    for (name, method), own in frame.groupby(["name", "method"], sort=False):
        figures = [
            f"{own[c].mean():.{DIGITS[c]}f} ± {own[c].sem():.{DIGITS[c]}f}"
            * own[c].notna().all().item()
            for c in columns
        ]
        lines.append([name, method, str(len(own)), *figures, f"{own['seconds'].max():.0f}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--name", action="append", choices=[*UCI, *BUNDLED])
    parser.add_argument("--method", action="append", choices=METHODS)
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--validation", action="store_true", help="score a seventh of the rest")
    parser.add_argument("--cells", type=Path, help="a file that keeps each result, to resume from")
    options = parser.parse_args()
    lines = (
        options.cells.read_text().splitlines() if options.cells and options.cells.exists() else []
    )
    known, cells = [json.loads(line) for line in lines], []
    for name in options.name or UCI:
        for method in options.method or METHODS:
            for split in range(options.splits):
                key = {"name": name, "method": method, "split": split, "cut": options.validation}
                cell = next((each for each in known if key.items() <= each.items()), None)
                if cell is None:
                    parts = split_of(options.data, name, split, options.validation)
                    cell = key | score(name, method, split, *parts)
                    print(json.dumps(cell), flush=True)
                    if options.cells:
                        with options.cells.open("a") as file:
                            print(json.dumps(cell), file=file)
                cells.append(cell)
    print(as_markdown(cells))


if __name__ == "__main__":
    main()
