"""One CNN on seven classes of Fashion-MNIST, under each method, with three classes held out.

    python -m benchmarks.unknown FOLDER [--validate] [--method dropout]

`--validate` scores rows cut from the training rows, and leaves the test rows alone.
"""

import argparse
import time
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn

import pyro_bnn as bnn
from pyro_bnn import classification

from . import fashion

HELD_OUT = torch.tensor([2, 5, 8])
"""Every third class: pullovers, sandals and bags."""
STEPS, BATCH, DRAWS = 4000, 128, 30
GUIDES = {
    "mean-field": bnn.guides.MeanField,
    "tilted": bnn.guides.Tilted,
    "implicit": bnn.guides.Implicit,
    "dropout": partial(bnn.guides.Dropout, p={"*": 0.2, "0.weight": 0}),
}


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5, stride=2, padding=2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 7)),
    )


def lifted(net, scale=None):
    return bnn.BNN(net, bnn.likelihoods.Categorical(), prior=bnn.priors.Normal(scale))


@cache
def plain(x, y, seed):
    """Adam on the cross entropy under a cosine schedule, as a posterior, with its seconds."""
    net, started = network(seed), time.process_time()
    adam = torch.optim.Adam(net.parameters(), 2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, STEPS)
    epochs = [torch.randperm(len(x)) for _ in range(STEPS * BATCH // len(x) + 1)]
    for rows in torch.cat(epochs).split(BATCH)[:STEPS]:
        adam.zero_grad()
        nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
        adam.step()
        schedule.step()
    weights = {name: value[None] for name, value in net.named_parameters()}
    return bnn.from_draws(lifted(net), weights), time.process_time() - started


def fit(method, x, y, scale):
    if method == "plain":
        return plain(x, y, 0)
    if method == "ensemble":
        members, seconds = zip(*(plain(x, y, seed) for seed in range(5)), strict=True)
        return bnn.ensemble(members), sum(seconds)
    model, started = lifted(network(0), scale), time.process_time()
    posterior = bnn.svi(model, GUIDES[method](model), x, y, steps=STEPS, batch_size=BATCH, seed=0)
    return posterior, time.process_time() - started


def main():
    methods = ["plain", *GUIDES, "ensemble"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--method", action="append", choices=methods)
    parser.add_argument("--prior-scale", type=float, default=0.3)
    options = parser.parse_args()
    (x, y), (test_x, test_y) = fashion.load("train"), fashion.load("t10k")
    if options.validate:
        x, y, test_x, test_y = x[5000:], y[5000:], x[:5000], y[:5000]
    fitted, known = ~torch.isin(y, HELD_OUT), ~torch.isin(test_y, HELD_OUT)
    x = x[fitted]
    y, targets = (labels.unique(return_inverse=True)[1] for labels in (y[fitted], test_y[known]))
    predictions, strange = {}, {}
    for method in options.method or methods:
        posterior, seconds = fit(method, x, y, options.prior_scale)
        predict = partial(posterior.predict, draws=DRAWS if method in GUIDES else None, seed=0)
        own = predictions[method] = predict(test_x[known])
        strange[method] = predict(test_x[~known])
        risk = classification.risk_coverage(own, targets)
        scores = {
            "accuracy": classification.accuracy(own, targets),
            "log density": bnn.Estimate.of_mean(own.log_prob(targets)),
            "calibration error": classification.calibration_error(own, targets),
            "AUROC": classification.auroc(own, strange[method]),
            "by information": classification.auroc(
                own, strange[method], score="mutual_information"
            ),
        }
        text = ", ".join(f"{name} {e.value:.4f} ± {e.stderr:.4f}" for name, e in scores.items())
        errors = f"error {risk.risk_at(1):.4f}, and {risk.risk_at(0.8):.4f} on the surest 80%"
        print(f"{method}: {text}, {errors}, {seconds:.0f} s of CPU", flush=True)
    figures = {
        "reliability": bnn.plots.reliability(predictions, targets),
        "risk_coverage": bnn.plots.risk_coverage(predictions, targets),
        "uncertainty": bnn.plots.uncertainty_histogram(predictions, targets, ood=strange),
    }
    for name, figure in figures.items():
        figure.savefig(options.folder / f"{name}.png", dpi=100)


if __name__ == "__main__":
    main()
