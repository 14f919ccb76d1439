"""Run a measurement in a copy of this process, so that it is cold but for its imports.

The parent must have started no thread, and so must not have computed with torch or JAX.
"""

import multiprocessing
import resource
import warnings
from concurrent.futures import ProcessPoolExecutor


def peak_megabytes(who=resource.RUSAGE_SELF):
    """The largest resident size so far. A forked process starts from its size at the fork."""
    return resource.getrusage(who).ru_maxrss / 1024


def forked(function, *args):
    """The dict that `function` returns, with the `megabytes` that it added at its peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_with_memory, function, *args).result()


def _with_memory(function, *args):
    warnings.simplefilter("ignore")
    before = peak_megabytes()
    found = function(*args)
    return {"megabytes": peak_megabytes() - before} | found
