"""The manual's example, on real fits."""

import re
from pathlib import Path

import pytest

MANUAL = (Path(__file__).parents[2] / "docs" / "compare.md").read_text(encoding="utf-8")


@pytest.mark.filterwarnings("error::RuntimeWarning:pyro_bnn")
def test_the_example_runs_and_the_manual_names_all_that_it_gives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], scope)
    table = scope["report"].table
    assert table.converged["nuts"] == 1
    assert table.importance_bound["mean-field"] < table.free_energy["mean-field"]
    assert abs(table.generalisation_error).max() < 0.1
    plots = [path.stem for path in Path("out").glob("*.png")]
    assert len(plots) == 7
    for name in [*table.columns, *plots]:
        assert f"`{name.removesuffix('_se')}`" in MANUAL
