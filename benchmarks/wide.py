"""Time every job on five models beside the peers, and print the tables of docs/speed.md.

Each measurement is saved as it ends, and a later run with the same --out makes only the rest.
"""

import argparse
import gc
import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch

from .contenders import in_numpyro, in_pyro, in_torch, ours, work
from .contenders.tasks import TASKS
from .forked import forked, peak_megabytes
from .prediction.report import duration, header, row
from .speed import ELBOS

US = "pyro-bnn"
MODULES = {US: ours, "Pyro": in_pyro, "NumPyro": in_numpyro, "bayesian-torch": in_torch}
GUIDES = "mean-field per-unit tilted implicit flow collapsed dropout full-covariance".split()  # noqa: SIM905
CALLS = ["laplace", "predict", "single_pass", "free_energy", "to_arviz", "compare"]
JOBS = [*GUIDES, "nuts", *CALLS, "command"]
LAZY = "diagnostics.comparison", "posterior.export", "inference.laplace", "inference.starts"
FIT_STEPS, LONG_FIT = 2000, 10.0
"""The shortest fit at the defaults, and the seconds beyond which a first call must beat Pyro's."""
SECONDS = 0.1
"""The least that one timing lasts, as does each stretch of steps in a real fit."""


def applies(job, task):
    if job == "collapsed":
        return not task.classes
    return task.name == "tiny" or job not in ("full-covariance", "command")


def settings(job, task):
    """For each contender that can do the job, the arguments to try."""
    layers, both = [["Reparameterization"], ["Flipout"]], [[True], [False]]
    if job in GUIDES:
        losses = ["Trace_ELBO", *["JitTrace_ELBO"] * (job != "tilted")]
        peers = {"Pyro": losses}
        if job == "mean-field":
            losses += ["TraceMeanField_ELBO", "JitTraceMeanField_ELBO"]
            peers |= {"NumPyro": ELBOS, "bayesian-torch": [kind for (kind,) in layers]}
        if job == "full-covariance":
            peers["NumPyro"] = ELBOS[:1]
        found = {name: [[job, setting] for setting in each] for name, each in peers.items()}
        if task.name == "cnn" and "NumPyro" in found:
            found["NumPyro"] = [[*setting, True] for setting in found["NumPyro"]]
        return {US: [[job]]} | found
    if job == "nuts":
        return {US: [[]], "Pyro": both, "NumPyro": [[]]}
    if job in ("predict", "free_energy"):  # Flipout does twice the work, for a gradient's sake.
        return {US: [[]], "Pyro": [[]], "NumPyro": both, "bayesian-torch": layers[:1]}
    return {US: [[]]} | ({"Pyro": [[]], "NumPyro": both} if job == "to_arviz" else {})


def measure(job, task, contender, setting, clock):
    """Seconds for the `first` step or call, with a fit's set-up, and for a `steady` one."""

    def timed(count):
        started = clock()
        done = run(count)
        task.wait()
        return clock() - started, done or count

    if job == "command":
        return command()
    started = clock()
    run = getattr(MODULES[contender], "svi" if job in GUIDES else job)(task, *setting)
    first = (0 if job in CALLS else clock() - started) + timed(1)[0]
    if contender == "Pyro" and job not in CALLS:  # TorchScript optimises over its next runs.
        timed(2 if job in GUIDES else 1)
    count, timings = 1, [timed(1)]
    while timings[0][0] < SECONDS:
        count = max(2 * count, min(int(1.5 * count * SECONDS / timings[0][0]), 30 * count))
        timings = [timed(count)]
    timings += [timed(count) for _ in range(2 if timings[0][0] < 0.5 else 0)]
    return {"first": first, "steady": statistics.median(s / done for s, done in timings)}


def command():
    """In new processes, imports included. The second finds the first one's compilations."""
    line = [sys.executable, "-c", "from pyro_bnn.cli import main; main()"]
    line += ["compare", "tanh", "--method", "mean-field"]
    with tempfile.TemporaryDirectory() as folder:
        options = {"env": os.environ | {"XDG_CACHE_HOME": folder}, "capture_output": True}
        first, steady = (
            work.timed(lambda: subprocess.run(line, check=True, **options))[0] for _ in range(2)
        )
    return {"first": first, "steady": steady, "megabytes": peak_megabytes(resource.RUSAGE_CHILDREN)}


def fill(results, options):
    for name in LAZY:
        importlib.import_module(f"pyro_bnn.{name}")
    gc.freeze()  # Or each copy's first collection would walk, and so copy, all that is imported.
    torch.backends.cudnn.allow_tf32 = False
    clock = time.process_time if options.cpu_time else time.perf_counter
    for turn, (job, task) in product(range(options.rounds), cells(options)):
        for contender, tried in settings(job, task).items():
            own = results.setdefault(f"{job} {task.name}", {}).setdefault(contender, {})
            for setting in tried if contender not in options.skip else ():
                key = repr([turn, *setting])
                if key in own and contender not in options.again:
                    continue
                try:
                    found = forked(measure, job, task, contender, setting, clock)
                except Exception as error:  # Such as a guide that TorchScript cannot trace.
                    found = {"error": f"{type(error).__name__}: {error}".splitlines()[0][:200]}
                own[key] = found
                print(job, task.name, contender, *setting, found, file=sys.stderr, flush=True)
                options.out.write_text(json.dumps(results, indent=1))


def cells(options):
    tasks = [replace(TASKS[name], device=options.device) for name in options.models]
    return [(job, task) for job in options.jobs for task in tasks if applies(job, task)]


def report(results, options):
    measured, failures, ratios = {}, [], []
    for job, task in cells(options):
        cell = measured[job, task.name] = {}
        for contender, own in results.get(f"{job} {task.name}", {}).items():
            if good := [found for found in own.values() if "error" not in found]:
                cell[contender] = good
            elif own:
                error = next(iter(own.values()))["error"]
                failures.append(f"- {contender} cannot run {job} on {task.name}: {error}")
    measured = {key: cell for key, cell in measured.items() if US in cell}
    peers = list(MODULES)[1:]
    columns = "over the fastest peer", "first call: ours, that peer's", "MB: ours, that peer's"
    header("job", "model", US, *peers, *columns)
    for key, cell in measured.items():
        best = {name: min(each, key=lambda f: f["steady"]) for name, each in cell.items()}
        times = [duration(best[name]["steady"]) if name in best else "" for name in MODULES]
        pair = [best.pop(US), *sorted(best.values(), key=lambda f: f["steady"])[:1]]
        ratios += [peer["steady"] / pair[0]["steady"] for peer in pair[1:]]
        firsts = ", ".join(duration(found["first"]) for found in pair)
        memory = ", ".join(f"{found['megabytes']:.0f}" for found in pair)
        row(*key, *times, f"{ratios[-1]:.2f}x" if best else "", firsts, memory)
    if ratios:
        mean, slower = statistics.geometric_mean(ratios), sum(ratio < 1 for ratio in ratios)
        print(f"\nOf {len(ratios)} cells with a peer, {slower} are slower than the fastest.")
        print(f"The geometric mean is {mean:.2f}x.")
    report_fits({k: cell for k, cell in measured.items() if k[0] in GUIDES and "Pyro" in cell})
    print("", *failures, sep="\n")


def report_fits(measured):
    """Each of ours counts its compilation, though a short fit of a large program skips it."""

    def whole(each, steps):
        return min(found["first"] + steps * found["steady"] for found in each)

    long = f"ours, for what takes Pyro {LONG_FIT:.0f} s"
    header("guide", "model", f"{FIT_STEPS:,} steps, first call", "Pyro's", "over Pyro", long)
    for key, cell in measured.items():
        own, pyro = whole(cell[US], FIT_STEPS), whole(cell["Pyro"], FIT_STEPS)
        steps = max((LONG_FIT - found["first"]) / found["steady"] for found in cell["Pyro"])
        row(
            *key,
            *map(duration, (own, pyro)),
            f"{pyro / own:.1f}x",
            duration(whole(cell[US], steps)),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--skip", nargs="+", choices=MODULES, default=[])
    parser.add_argument("--again", nargs="+", choices=MODULES, default=[], help="even if saved")
    parser.add_argument("--rounds", type=int, default=2, help="of which each keeps its best")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, help="by default out/wide-DEVICE.json")
    parser.add_argument("--cpu-time", action="store_true", help="for one core of a busy machine")
    parser.add_argument("--report", action="store_true", help="print what is saved, and no more")
    options = parser.parse_args()
    options.out = options.out or Path(f"out/wide-{options.device}.json")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(options.out.read_text()) if options.out.exists() else {}
    if not options.report:
        fill(results, options)
    report(results, options)


if __name__ == "__main__":
    main()
