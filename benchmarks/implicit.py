"""The implicit guide against known posteriors, and on a network of 20 million weights.

python -m benchmarks.implicit small FOLDER
python -m benchmarks.implicit large FOLDER [--width 4096]
"""

import argparse
import resource
import time
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from torch import nn

import pyro_bnn as bnn
from pyro_bnn.guides import Implicit, MeanField

from . import fashion

SEEDS = range(5)
B_MEAN, A_MEAN = torch.tensor([[1, -1, 0.5], [0.5, 1, -1.5]]), torch.tensor([[1], [-1], [1.5]])


def tanh_model(x, y=None):
    """Its prior means tell the three units apart."""
    b = pyro.sample("b", dist.Normal(B_MEAN, 0.5).to_event(2))
    a = pyro.sample("a", dist.Normal(A_MEAN, 0.5).to_event(2))
    with pyro.plate("data", len(x)):
        return pyro.sample("y", dist.Normal((x @ b).tanh() @ a, 0.3).to_event(1), obs=y)


def linear_model(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([30]).to_event(1))
    with pyro.plate("data", len(x)):
        return pyro.sample("y", dist.Normal(x @ w, 0.5), obs=y)


def agreement(first, second):
    return float(torch.stack([torch.as_tensor(c.across) for c in (first, second)]).corrcoef()[0, 1])


def against_nuts(seed, folder):
    torch.manual_seed(seed)
    x = torch.randn(1060, 2)
    y = tanh_model(x)
    fits = {"NUTS": bnn.nuts(tanh_model, x[:60], y[:60], target_accept=0.95, seed=seed)}
    for name, family in {"implicit": Implicit, "mean-field": MeanField}.items():
        fits[name] = bnn.svi(tanh_model, family(tanh_model), x[:60], y[:60], seed=seed)
    found = {name: bnn.correlations(fit, draws=4000, seed=0) for name, fit in fits.items()}
    distance = bnn.compare(fits, test=(x[60:], y[60:]), anneal=False, seed=0).table["distance"]
    print(
        f"tanh: correlations agree to {agreement(found['NUTS'], found['implicit']):.3f}; distance "
        f"to NUTS {distance['implicit']:.3f}, mean-field's {distance['mean-field']:.3f}"
    )
    if seed == 0:
        bnn.plots.correlation(found).savefig(folder / "correlation.png", dpi=100)


def against_normal(seed):
    torch.manual_seed(seed)
    x = torch.randn(100, 30) + 0.8 * torch.randn(100, 1)
    y = linear_model(x)
    fit = bnn.svi(linear_model, Implicit(linear_model), x, y, seed=seed)
    x, y = x.double(), y.double()
    exact = (x.T @ x / 0.25 + torch.eye(30)).inverse()
    truth = -dist.MultivariateNormal(0 * y, x @ x.T + 0.25 * torch.eye(100)).log_prob(y)
    error = (fit.sample(50_000, seed=0)["w"].T.cov() - exact).norm() / exact.norm()
    bound, linearised = fit.free_energy(seed=0), fit.training_objective(draws=10_000, seed=0)
    print(
        f"normal: covariance off by {error:.3f}; bound {bound.value - truth:+.2f} ± "
        f"{bound.stderr:.2f}, linearised {linearised.value - truth:+.2f} ± {linearised.stderr:.2f}"
    )


def two_modes(seed):
    problem = bnn.singular.two_weight(a=1.0, b=2.0)
    for rows in (100, 1000):
        x, y = problem.data(rows, seed=seed)
        fit = bnn.svi(problem.model, Implicit(problem.model), x, y, seed=seed)
        share = float((fit.sample(10_000, seed=0)["a"] > 0).float().mean())
        gap = fit.free_energy(seed=0).value - bnn.singular.two_weight_free_energy(x, y)
        print(f"two modes, {rows} rows: the smaller has {min(share, 1 - share):.2f}; gap {gap:.2f}")


def shuffling_cost(posterior, net, x, y, groups):
    """The log likelihood a row that is lost when the three layers come from three draws."""

    def log_likelihood(draws, positions):
        weights = {name: value[positions[int(name[0]) // 2]] for name, value in draws.items()}
        return -nn.functional.cross_entropy(torch.func.functional_call(net, weights, x), y).double()

    costs = []
    for seed in range(groups):
        draws = posterior.sample(3, seed=seed)
        whole = sum(log_likelihood(draws, [i] * 3) for i in range(3))
        apart = sum(log_likelihood(draws, torch.arange(3).roll(i)) for i in range(3))
        costs.append((whole - apart) / 3)
    return bnn.Estimate.of_mean(torch.stack(costs))


def large(width, folder):
    (x, y), (test_x, test_y) = ((x.flatten(1), y) for x, y in map(fashion.load, ("train", "t10k")))
    torch.manual_seed(0)
    layers = nn.Linear(784, width), nn.Linear(width, width), nn.Linear(width, 10)
    net = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
    model = bnn.BNN(net, bnn.likelihoods.Categorical())
    print(f"{sum(p.numel() for p in net.parameters()):,} weights")
    guide = Implicit(model)
    guide(x[:128], y[:128])
    start = bnn.from_guide(model, guide, data=(x[:128], y[:128]))
    for family in (MeanField(model), guide):
        calls = []

        def watch(progress, calls=calls):
            calls.append((progress.step, time.perf_counter(), time.process_time()))

        fit = bnn.svi(model, family, x, y, steps=600, batch_size=128, callback=watch, seed=0)
        steps, wall, processor = (b - a for a, b in zip(calls[0], calls[-1], strict=True))
        prediction = fit.predict(test_x, draws=8, seed=0)
        print(
            f"{type(family).__name__}: {wall / steps:.3f} s a step ({processor / steps:.3f} s of "
            f"CPU), accuracy {bnn.classification.accuracy(prediction, test_y)}, log density "
            f"{bnn.Estimate.of_mean(prediction.log_prob(test_y))}",
            flush=True,
        )
    fits = {"at the start": start, "trained": fit}
    for name, each in fits.items():
        cost = shuffling_cost(each, net.requires_grad_(False), x[:500], y[:500], 24)
        print(f"{name}, shuffling the layers' draws costs {cost} a row", flush=True)
    sites = [name for name in dict(net.named_parameters()) if name.endswith("bias")]
    found = {n: bnn.correlations(f, sites=sites, draws=300, seed=0) for n, f in fits.items()}
    print(f"the biases' cross-layer correlations agree to {agreement(*found.values()):.2f}")
    bnn.plots.correlation(found).savefig(folder / "large_correlation.png", dpi=100)
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["small", "large"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--width", type=int, default=4096)
    options = parser.parse_args()
    if options.job == "large":
        large(options.width, options.folder)
        return
    for seed in SEEDS:
        against_nuts(seed, options.folder)
        against_normal(seed)
        two_modes(seed)


if __name__ == "__main__":
    main()
