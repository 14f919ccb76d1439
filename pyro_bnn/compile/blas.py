"""Keep SciPy's BLAS, in which XLA factorises matrices on a CPU, to one thread.

Its idle threads spin, on the cores that XLA's own need for the rest of a step.
"""

import sys
import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cache

from threadpoolctl import ThreadpoolController

_LAPACK = "scipy.linalg.cython_lapack"
"""JAX imports it for the first program that needs it."""


def one_blas_thread() -> AbstractContextManager[object]:
    """The limit belongs to the whole process, so only the main thread sets and lifts it."""
    if _LAPACK not in sys.modules or threading.current_thread() is not threading.main_thread():
        return nullcontext()
    return _libraries().limit(limits=1)


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
