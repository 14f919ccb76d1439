import gc
import os

import pyro
import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
os.environ["XDG_CACHE_HOME"] = os.devnull  # Or the command would turn on JAX's cache for all tests.


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Or each full collection walks all that earlier tests have compiled, which takes a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_state():
    with torch.random.fork_rng(), pyro.get_param_store().scope():
        torch.manual_seed(0)
        yield
