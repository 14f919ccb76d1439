"""From the options of `pyro-bnn sweep` to a sweep."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import click

from ..singular import Method, Problem, Sweep, sweep
from ..singular.sweeps.run import SIZES
from .methods import GUIDES


def run_sweep(
    problems: Mapping[str, Problem],
    methods: Sequence[str],
    sizes: Sequence[int],
    seeds: int,
    steps: int | None,
    workers: int | None,
    dask: str | None,
    out: Path | None,
) -> Sweep:
    chosen = {m: Method(GUIDES[m], steps=steps) if m in GUIDES else Method(m) for m in methods}
    sizes = sorted(set(sizes or SIZES))
    with _executor(workers, dask) as executor:
        return sweep(problems, chosen, sizes=sizes, seeds=seeds, executor=executor, folder=out)


@contextmanager
def _executor(workers: int | None, dask: str | None) -> Iterator[Executor]:
    if dask is None:
        pool = ThreadPoolExecutor(workers or os.cpu_count())
        try:
            yield pool
        finally:
            pool.shutdown(wait=False)  # Ctrl-C must not wait for the fits under way.
        return
    try:
        from distributed import Client

        client = Client(dask)
    except ImportError:
        raise click.ClickException("--dask needs the extra: pip install '.[dask]'") from None
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot reach the Dask scheduler: {error}") from None
    with client:
        yield client.get_executor()
