"""Several SVI fits, such as the seeds of one experiment, in one compiled program."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..posterior.base import Posterior
from ..runtime import Pacer, require_not_stopped
from .compiled_engine import CompiledEngine, advance_together
from .fit import Fit, FitError


def run_together(fits: Sequence[Fit]) -> list[Posterior | FitError]:
    """Each fit keeps its own data, noise and schedule, and one that fails stops no other.

    Those that recorded the same program share a loop; the rest take turns.
    """
    groups: dict[Any, list[Fit]] = defaultdict(list)
    for fit in fits:
        require_not_stopped()
        fit.start(alone=False)
        groups[fit.engine.kind if isinstance(fit.engine, CompiledEngine) else fit].append(fit)
    failures: dict[Fit, FitError] = {}
    for group in groups.values():
        pacer = Pacer()
        while not all(fit.over for fit in group):
            with pacer:
                failures |= _advance(group, pacer.size)
    return [failures.get(fit) or fit.result() for fit in fits]


def _advance(group: list[Fit], most: int) -> dict[Fit, FitError]:
    failures = {}
    histories: list[Any] = [None]
    if len(group) > 1:
        engines: list[Any] = [fit.engine for fit in group]
        starts, rates = [fit.step for fit in group], [fit.rates(most) for fit in group]
        histories = advance_together(engines, starts, rates)
    for fit, terms in zip(group, histories, strict=True):
        try:
            if terms is None:
                fit.advance(most)
            elif len(terms):
                fit.accept(terms)
        except FitError as error:
            failures[fit] = error
        if not (fit.due or fit.over):
            fit.hold_review()
    return failures
