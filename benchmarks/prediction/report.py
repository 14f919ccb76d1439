"""Timing, and tables for the docs."""

import statistics
import time


def timed(call):
    """The result, and the seconds of CPU time; on one thread of an idle machine, of wall clock."""
    started = time.process_time()
    return call(), time.process_time() - started


def race(calls, *, rounds, seconds=0.05):
    """Each call's median wall-clock time once warm, over rounds in which they take turns."""
    repeats, times = {}, {name: [] for name in calls}
    for name, call in calls.items():
        call()
        repeats[name] = max(1, int(seconds / max(timed(call)[1], 1e-5)))
    for _ in range(rounds):
        for name, call in calls.items():
            started = time.perf_counter()
            for _ in range(repeats[name]):
                call()
            times[name].append((time.perf_counter() - started) / repeats[name])
    return {name: statistics.median(each) for name, each in times.items()}


def header(*columns):
    print()
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def duration(seconds):
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * factor:.3g} {unit}"
