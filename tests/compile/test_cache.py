import os

import jax
import pytest
from cases import run_python

from pyro_bnn.compile.cache import cache_compilations

FIT = """
import jax, torch, pyro_bnn as bnn
from cases import Linear
from pyro_bnn.compile.cache import cache_compilations
cache_compilations()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
torch.manual_seed(0)
case = Linear.simulate()
fit = bnn.svi(case.model, bnn.guides.MeanField(case.model), case.x, case.y, steps=50, seed=0)
print(events.count("cache_misses"), events.count("cache_hits"), fit.history["loss"].sum())
"""


def test_a_second_process_compiles_nothing_and_gets_the_same_result(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    misses, _, loss = run_python(FIT).split()
    assert int(misses) >= 2
    assert run_python(FIT).split() == ["0", misses, loss]
    (folder,) = (tmp_path / "pyro-bnn").iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.fixture
def settings(monkeypatch):
    """What would be set in JAX."""
    found = {}
    monkeypatch.setattr(jax.config, "update", found.__setitem__)
    return found


def test_a_folder_that_cannot_be_used_leaves_jax_alone(tmp_path, settings):
    shared = cache_compilations(tmp_path)
    assert settings["jax_compilation_cache_max_size"] > 0
    settings.clear()
    shared.chmod(0o777)
    (tmp_path / "file").touch()
    assert cache_compilations(tmp_path) is None
    assert cache_compilations(tmp_path / "file") is None
    assert not settings


def test_what_a_killed_process_left_half_written_is_removed(tmp_path, settings):
    folder = cache_compilations(tmp_path)
    for name in ("whole-cache", "whole-atime", "half-cache"):
        (folder / name).touch()
    cache_compilations(tmp_path)
    assert set(os.listdir(folder)) - {".lockfile"} == {"whole-cache", "whole-atime"}
