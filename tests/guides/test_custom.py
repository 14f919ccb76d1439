"""The worked examples in the top-level `guides/`."""

import ast
import runpy

import pytest
from cases import ROOT, Linear

import pyro_bnn as bnn

LOW_RANK = ROOT / "guides" / "low_rank.py"


@pytest.mark.parametrize("path", sorted((ROOT / "guides").glob("*.py")), ids=lambda path: path.stem)
def test_an_example_is_short_and_uses_only_public_names(path):
    source = path.read_text(encoding="utf-8")
    assert len(source.splitlines()) < 60
    assert source.count("pyro_bnn") == source.count("import pyro_bnn as bnn\n") == 1
    names = [node.attr for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    assert [name for name in names if name.startswith("_") and not name.endswith("__")] == []


def test_the_low_rank_guide_compiles_and_recovers_a_correlated_posterior():
    case, guide = Linear.simulate(), runpy.run_path(str(LOW_RANK))["LowRank"]
    fit = bnn.svi(
        case.model, guide(case.model, rank=2), case.x, case.y, init=case.exact_posterior(), seed=0
    )
    assert fit.diagnostics.engine == "compiled"
    case.assert_recovered(fit.sample(5000, seed=0)["w"])
    assert fit.free_energy(seed=0).value == pytest.approx(case.free_energy, abs=0.1)


def test_the_example_runs_and_beats_mean_field(capsys):
    runpy.run_path(str(LOW_RANK), run_name="__main__")
    mean_field, low_rank = (float(line.split()[3]) for line in capsys.readouterr().out.splitlines())
    assert low_rank < mean_field - 2
