"""Time pyro-bnn beside its peers, and print the table: `make bench`.

Each contender runs in a new process, at each of its ordinary settings, and keeps its best.
"""

import argparse
import os
import platform
import statistics
import subprocess
import sys
from importlib.metadata import version

THREADS = sorted({1, os.cpu_count()})
ELBOS = ("Trace_ELBO", "TraceMeanField_ELBO")
SEEDS = range(3)


def each(call, settings=("",), repeats=("",)):
    """Calls by setting. The median is taken over repeats, which fill the template's `{r}`."""
    return [[call.format(s=repr(s), r=r) for r in repeats] for s in settings]


def tanh_step(particles):
    return {
        "pyro-bnn": each(f"ours.tanh_step({particles})"),
        "NumPyro": each(f"in_numpyro.tanh_step({particles}, {{s}})", ELBOS),
        "Pyro": each(f"in_pyro.tanh_step({particles}, {{s}})", THREADS),
    }


# The work, its unit, how many of those make a second, and the contenders.
JOBS = {
    "step": ("SVI step, tanh, 1 particle", "µs", 1e6, tanh_step(1)),
    "step10": ("SVI step, tanh, 10 particles", "µs", 1e6, tanh_step(10)),
    "fit": (
        "5,000 such steps, first call",
        "s",
        1,
        {
            "pyro-bnn": each("ours.tanh_fit()", repeats=SEEDS),
            "NumPyro": each("in_numpyro.tanh_fit({s})", ELBOS, SEEDS),
            "Pyro": each("in_pyro.tanh_fit({s})", THREADS),
        },
    ),
    "flow": (
        "The paper's flow, 5,000 steps, first call",
        "s",
        1,
        {
            "pyro-bnn": each("ours.flow_fit()", repeats=SEEDS),
            "Pyro": each("in_pyro.flow_fit('Trace_ELBO', {s})", THREADS),
            "Pyro, JIT": each("in_pyro.flow_fit('JitTrace_ELBO', {s})", THREADS),
        },
    ),
    "reflow": (
        "The same, on new data",
        "s",
        1,
        {
            "pyro-bnn": each("ours.flow_fit(again=True)"),
            "Pyro, JIT": each("in_pyro.flow_fit('JitTrace_ELBO', {s})", THREADS),
        },
    ),
    "nuts": (
        "NUTS, tanh, 4 chains, first call",
        "ESS/s",
        1,
        {
            "pyro-bnn": each("ours.tanh_nuts({r})", repeats=SEEDS),
            "NumPyro": each("in_numpyro.tanh_nuts({r}, {s})", ("parallel", "vectorized"), SEEDS),
            "Pyro": each("in_pyro.tanh_nuts()"),
        },
    ),
    "mlp": (
        "SVI step, MLP, batch 128",
        "ms",
        1e3,
        {
            "pyro-bnn": each("ours.mlp_step()"),
            "bayesian-torch": each(
                "in_torch.bayesian_torch_step({s})", ("LinearReparameterization", "LinearFlipout")
            ),
            "Pyro": each("in_pyro.mlp_step({s})", (*ELBOS, *(f"Jit{name}" for name in ELBOS))),
            "a plain network": each("in_torch.plain_step()"),
        },
    ),
}


def measure(call):
    module = call.partition(".")[0]
    code = f"from benchmarks.contenders import {module}; print({call})"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{call} failed:\n{result.stderr}")
    value = float(result.stdout.split()[-1])
    print(f"{call}: {value:.4g}", file=sys.stderr)
    return value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}; by default all")
    parser.add_argument("--skip", action="append", default=[], metavar="PEER")
    options = parser.parse_args()
    lines = ["| work | pyro-bnn | peer | its figure | our speed over its |", "|" + " --- |" * 5]
    for work, unit, scale, contenders in (JOBS[name] for name in options.jobs or JOBS):
        best = max if unit == "ESS/s" else min
        figures = {
            name: scale * best(statistics.median(map(measure, calls)) for calls in settings)
            for name, settings in contenders.items()
            if name not in options.skip
        }
        ours = figures.pop("pyro-bnn")
        lead = f"{work} | {ours:.3g} {unit}"
        for name, figure in figures.items():
            ratio = ours / figure if best is max else figure / ours
            lines.append(f"| {lead} | {name} | {figure:.3g} {unit} | {ratio:.2f}x |")
            lead = " |"
    packages = ", ".join(f"{p} {version(p)}" for p in ("torch", "pyro-ppl", "jax", "numpyro"))
    print("\n".join(lines), f"\n\n{os.cpu_count()} cores, {platform.machine()}; {packages}")


if __name__ == "__main__":
    main()
