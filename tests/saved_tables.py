"""Small files that `pyro-bnn fit` wrote. Run this file to save those that tests/saved/ lacks.

Every later release must open them, so once released, neither a file nor `NEW` may change: a new
format adds a folder. Each file also holds the table that `predict` made of it.
"""

import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from click.testing import CliRunner

import pyro_bnn as bnn
from pyro_bnn.cli import fitted, fitting, main

FOLDER = Path(__file__).parent / "saved" / "command"
TARGETS = {"numbers": "price", "classes": "sold"}
"""The default fits of these have the command's two networks."""
NEW = """\
colour,day,weight,price,sold
red,2024-01-05,1.5 kg,2.0,no
BLUE,2024-01-20,0.25 kg,1.0,no
red,2024-02-01,,5.5,yes
green,2024-01-10,2 kg,3.0,yes
"""


def made_up_rows():
    """With text, dates, a unit and a missing cell, each of which the file must remember."""
    rng = np.random.default_rng(0)
    weight, is_red = rng.uniform(0, 3, 40).round(2), np.arange(40) % 2
    price = (1 + weight + is_red + 0.2 * rng.normal(size=40)).round(2)
    columns = {
        "weight": ["", *(f"{each} kg" for each in weight[1:])],
        "colour": np.where(is_red, "red", "blue"),
        "day": pd.date_range("2024-01-01", periods=40),
        "price": price,
        "sold": np.where(price + 0.5 * rng.normal(size=40) > 3, "yes", "no"),
    }
    return pd.DataFrame(columns)


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def predicted(path, folder):
    (folder / "new.csv").write_text(NEW)
    return run("predict", path, folder / "new.csv")


def save(path, target, folder):
    made_up_rows().to_csv(folder / "rows.csv", index=False)
    options = "--target", target, "--missing", "fill", "--hidden", 2
    with patch.object(fitting, "MAX_SAVED_VALUES", 0):  # As few draws as it ever keeps.
        run("fit", folder / "rows.csv", *options, "--out", path)
    extra = bnn.load_extra(path) | {"predicted": predicted(path, folder)}
    fitted.load_fit(path)[0].save(path, extra=extra)


if __name__ == "__main__":
    for name, target in TARGETS.items():
        path = FOLDER / f"version_{fitted.VERSION}" / f"{name}.safetensors"
        if not path.exists():
            with tempfile.TemporaryDirectory() as folder:
                save(path, target, Path(folder))
            print("wrote", name)
