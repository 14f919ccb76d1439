import gc
import os
import signal

import pyro
import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
os.environ["XDG_CACHE_HOME"] = os.devnull  # Or the command would turn on JAX's cache for all tests.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore Ctrl-C.

# XLA starts a thread for each core that it may use, and those of two workers would spin in turns.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores = sorted(os.sched_getaffinity(0))
    shares = min(len(cores), int(os.environ["PYTEST_XDIST_WORKER_COUNT"]))
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % shares :: shares])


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
