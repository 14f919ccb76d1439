import ast
from importlib.util import resolve_name

import pytest
from cases import ROOT, run_python

import pyro_bnn as bnn

ORDER = [
    "cli",
    "singular",
    "diagnostics",
    "inference",
    "posterior",
    "objectives",
    "guides",
    "model",
    "distributions",
    "compile",
    "runtime",
    "capacity",
    "storage",
    "version",
]
PACKAGE = ROOT / "pyro_bnn"
SOURCES = sorted(path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")


def imported_layers(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        names = []
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        yield from ((n + ".").split(".")[1] for n in names if n.split(".")[0] == "pyro_bnn")


def test_imports_run_one_way():
    for path in SOURCES:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert set(imported_layers(path)) <= set(ORDER[ORDER.index(own) :]), path


def test_the_compile_layer_knows_nothing_of_pyro():
    for path in (PACKAGE / "compile").rglob("*.py"):
        assert set(imported_layers(path)) <= {"compile"}
        assert "import pyro" not in path.read_text()


@pytest.mark.parametrize("name", bnn.__all__)
def test_public_names_load(name):
    assert getattr(bnn, name).__doc__


def test_importing_the_package_imports_no_jax():
    code = """
import sys, pyro_bnn as bnn
print("torch" in sys.modules)
bnn.BNN, bnn.svi, bnn.nuts, bnn.guides.MeanField
print("jax" in sys.modules)
"""
    assert run_python(code).split() == ["False", "False"]
