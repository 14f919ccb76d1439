"""What `compare` does: fit one method after another, and score those that finish."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click

from ..diagnostics.comparison import Comparison, compare
from ..inference.svi import FitError
from ..posterior.base import Posterior
from .methods import Plan, advice
from .process import tell

MIN_NOTED_SECONDS = 0.5


class Outcome(NamedTuple):
    comparison: Comparison
    notes: list[str]
    """What the user was told about the job and its fits. A report lists them."""
    stopped: bool
    """Whether Ctrl-C cut it short."""


def run_comparison(
    plan: Plan, methods: Sequence[str], anneal: bool | None, checkpoints: Path | None
) -> Outcome:
    """A method that fails or is stopped is noted and left out, so that the others' work is kept."""
    job, notes, stopped = plan.job, list(plan.job.notes), False
    posteriors: dict[str, Posterior] = {}

    def note(*lines: str) -> None:
        notes.extend(lines)
        tell(*lines)

    if not methods and "nuts" not in (methods := plan.default_methods()):
        note("NUTS would take long on this many rows and weights; --method nuts runs it")
    for method in dict.fromkeys(methods):
        started = time.perf_counter()
        try:
            fit = plan.fit(method, checkpoints and checkpoints / f"{method}.checkpoint")
        except (FitError, MemoryError, ValueError) as error:
            note(f"{method} failed: {str(error) or 'there is not enough memory'}")
            continue
        except KeyboardInterrupt:
            if not posteriors:
                raise
            note(f"Ctrl-C stopped {method}, so only the fits before it are compared")
            stopped = True
            break
        posteriors[method], seconds = fit, time.perf_counter() - started
        tell(f"fitted {method} in {seconds:.1f} s")
        if (more := seconds - (fit.diagnostics.seconds or 0)) > MIN_NOTED_SECONDS:
            note(f"the seconds of {method} leave out {more:.1f} s for the fits that prepared it")
        note(*advice(method, fit))
    if not posteriors:
        raise click.ClickException("no method could be fitted")
    comparison = compare(
        posteriors,
        test=job.test,
        truth=job.truth,
        anneal=anneal,
        seed=plan.settings.seed,
        input_names=job.input_names,
        target_name=job.target_name,
    )
    return Outcome(comparison, notes, stopped)
