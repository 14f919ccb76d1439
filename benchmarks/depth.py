"""The tilted guide on deep ReLU networks of width 128, with He's initialisation, on Fashion-MNIST.

python -m benchmarks.depth grid FOLDER     # accuracy by depth and initial variance; two pictures
python -m benchmarks.depth priors          # Brier scores and steps to an accuracy, by prior
"""

import argparse
from functools import partial
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from matplotlib.figure import Figure
from torch import nn

import pyro_bnn as bnn
from pyro_bnn.guides import MeanField, Tilted

from . import fashion

DEPTHS, VARIANCES = (5, 10, 20, 30), (0.0005, 0.05, 0.5)
GUIDES = {
    "mean-field": MeanField,
    "tilted, published rule": partial(Tilted, tilt="published"),
    "tilted": Tilted,
}
PRIORS = {
    "stabilising": partial(Tilted, combined=False),
    "regularising": partial(Tilted, tilt=None),
    "combined": Tilted,
    "empirical Bayes": MeanField,
}
WANTED = 0.8


class Learned(bnn.priors.Prior):
    """A normal prior whose scale `svi` learns."""

    def __init__(self, name):
        self.name = name

    def distribution(self, weight):
        start = partial(weight.number, weight.scale)
        return dist.Normal(0.0, pyro.param(self.name, start, dist.constraints.positive))


def network(depth, *, learned_prior=False):
    torch.manual_seed(0)
    layers = []
    for sizes in pairwise([784, *[128] * depth, 10]):
        layers += [nn.Linear(*sizes), nn.ReLU()]
        nn.init.kaiming_normal_(layers[-2].weight)
        nn.init.zeros_(layers[-2].bias)
    net = nn.Sequential(nn.Flatten(), *layers[:-1])
    prior = {name: Learned(name) for name, _ in net.named_parameters()} if learned_prior else None
    return bnn.BNN(net, bnn.likelihoods.Categorical(), prior=prior)


def accuracy(posterior, x, y, draws):
    return bnn.classification.accuracy(posterior.predict(x, draws=draws, seed=0), y).value


def grid(train, test, folder):
    found = np.full((len(GUIDES), len(DEPTHS), len(VARIANCES)), np.nan)
    for i, j, k in np.ndindex(found.shape):
        label, model = list(GUIDES)[i], network(DEPTHS[j])
        guide = GUIDES[label](model, init_scale=VARIANCES[k] ** 0.5)
        try:
            fit = bnn.svi(model, guide, *train, steps=600, batch_size=128, seed=0)
            found[i, j, k] = accuracy(fit, *test, draws=20)
        except bnn.FitError:
            pass
        print(f"{label}, depth {DEPTHS[j]}, {VARIANCES[k]}: {found[i, j, k]:.3f}", flush=True)
    figure = Figure(figsize=(9.5, 3.2), layout="constrained")
    for ax, label, table in zip(figure.subplots(1, 3, sharey=True), GUIDES, found, strict=True):
        ax.imshow(table, vmin=0.1, vmax=1.2, cmap="Greens", aspect="auto")
        for (row, column), value in np.ndenumerate(table):
            text = "diverges" if np.isnan(value) else f"{value:.2f}"
            ax.text(column, row, text, ha="center", va="center")
        ax.set(title=label, xlabel="initial variance")
        ax.set_xticks(range(len(VARIANCES)), VARIANCES)
        ax.set_yticks(range(len(DEPTHS)), DEPTHS)
    figure.axes[0].set_ylabel("hidden layers")
    figure.suptitle("Test accuracy after 600 steps")
    figure.savefig(folder / "depth.png", dpi=110)
    model, starts, rows = network(20), {}, [part[:500] for part in train]
    for label, family in GUIDES.items():
        guide = family(model, init_scale=0.05**0.5)
        guide(*rows)
        starts[label] = bnn.from_guide(model, guide, data=rows)
    bnn.plots.signal(starts, rows[0], seed=0).savefig(folder / "signal.png", dpi=110)


def priors(train, test):
    validation, train = ([part[rows] for part in train] for rows in np.s_[:1000, 1000:])
    for variance, (label, family) in product((0.0005, 0.05), PRIORS.items()):
        model, reached = network(10, learned_prior=label == "empirical Bayes"), []

        def watch(progress, reached=reached):
            if not reached and accuracy(progress.posterior, *validation, draws=10) >= WANTED:
                reached.append(progress.step)

        guide = family(model, init_scale=variance**0.5)
        fit = bnn.svi(model, guide, *train, steps=2500, batch_size=128, callback=watch, seed=0)
        prediction = fit.predict(test[0], draws=30, seed=0)
        print(
            f"{label}, {variance}: accuracy {bnn.classification.accuracy(prediction, test[1])}, "
            f"Brier {bnn.classification.brier_score(prediction, test[1])}, "
            f"steps to {WANTED}: {reached[0] if reached else 'never'}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["grid", "priors"])
    parser.add_argument("folder", type=Path, nargs="?", default=Path())
    options = parser.parse_args()
    data = fashion.load("train"), fashion.load("t10k")
    if options.job == "grid":
        grid(*data, options.folder)
    else:
        priors(*data)


if __name__ == "__main__":
    main()
