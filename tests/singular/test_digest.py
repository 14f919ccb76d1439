import importlib
import sys

import optax
import pytest
from cases import run_python

from pyro_bnn.singular.sweeps.digest import digest_of

SETTINGS = "LIMIT = 100\n"
SOURCE = """
import threading
import numpy as np, torch, settings
from torch import nn

TABLE = {"rare": np.array([1.5]), "names": {"a", "b", "c"}}
UNUSED = 1

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.lock = nn.Parameter(torch.tensor([2.5])), threading.Lock()

    def forward(self, x):
        return x.tanh()

def helper(x, power=3):
    return helper(x) ** power * TABLE["rare"]

def make(scale, net=Net()):
    return lambda x: net(x) * scale if x < settings.LIMIT else [helper(x) + 7 for _ in x]

model = make(0.25)
"""


@pytest.fixture
def digest(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def after(old="", new=""):
        for name, text in {"settings": SETTINGS, "edited": SOURCE}.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
        importlib.invalidate_caches()
        try:
            return digest_of(importlib.import_module("edited").model)
        finally:
            del sys.modules["settings"], sys.modules["edited"]

    return after


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("100", "101"),
        ("1.5", "1.6"),
        ("2.5", "2.6"),
        ("tanh", "relu"),
        ("power=3", "power=2"),
        ("+ 7", "- 7"),
        ("0.25", "0.26"),
        ('"c"', '"d"'),
    ],
)
def test_it_sees_an_edit_to_anything_that_the_model_reaches(digest, old, new):
    assert digest(old, new) != digest()


def test_it_is_blind_to_the_rest_and_the_same_in_a_new_process(digest, tmp_path):
    assert digest("UNUSED = 1", "# A comment.\nUNUSED = 2") == digest()
    code = f"""
import sys; sys.path.insert(0, {str(tmp_path)!r})
import edited
from pyro_bnn.singular.sweeps.digest import digest_of
print(digest_of(edited.model))
"""
    assert run_python(code).strip() == digest()


def test_it_sees_the_rate_inside_an_optimiser():
    first, again, other = (digest_of(optax.adam(rate)) for rate in (0.1, 0.1, 0.2))
    assert first == again != other
