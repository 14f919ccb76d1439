import threading

import pytest
import scipy.linalg.cython_lapack  # noqa: F401
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from pyro_bnn.compile.backend import on_device

CPU = torch.device("cpu")


def threads():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def two_threads():
    with threadpool_limits(2, "blas"):
        yield


def test_the_limit_is_lifted_after_an_error():
    with pytest.raises(KeyError), on_device(CPU):
        raise KeyError
    assert threads() == {2}


def test_a_thread_that_leaves_later_does_not_keep_the_limit():
    entered, leave = threading.Event(), threading.Event()

    def hold():
        with on_device(CPU):
            entered.set()
            leave.wait(30)

    other = threading.Thread(target=hold)
    with on_device(CPU):
        other.start()
        entered.wait(30)
        meanwhile = threads()
    leave.set()
    other.join()
    assert (meanwhile, threads()) == ({1}, {2})
