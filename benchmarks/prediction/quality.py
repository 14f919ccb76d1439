"""Single-pass prediction beside sampling, Laplace and the plain network.

    python -m benchmarks.prediction.quality mlp cnn transformer
    python -m benchmarks.prediction.quality concrete energy yacht power --data DATA

DATA is as for `benchmarks.uci`. Scales are fitted on validation rows cut from the training rows.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional

import pyro_bnn as bnn

from .. import fashion
from . import networks
from .report import duration, header, row, timed


class Task(NamedTuple):
    net: nn.Module
    model: bnn.BNN
    guide: bnn.Posterior
    """The mean-field fit."""
    train: tuple
    validation: tuple
    test: tuple
    foreign: torch.Tensor
    """Inputs from another distribution."""
    log_unit: float = 0.0


class LastBlock(nn.Module):
    """A pretrained vision transformer's last block, under a new head."""

    def __init__(self, backbone):
        super().__init__()
        self.block, self.norm = backbone.encoder.layer[-1], backbone.layernorm
        self.head = nn.Linear(backbone.config.hidden_size, 10)

    def forward(self, tokens):
        return self.head(self.norm(self.block(tokens)[:, 0]))


def digits(count):
    images = torch.tensor(load_digits().images[:count, None], dtype=torch.float32) * (255 / 16)
    return (functional.interpolate(images, 28, mode="bilinear") - fashion.MEAN) / fashion.SPREAD


def fashion_task(name):
    rows, held_out, tested, foreign, steps, svi_steps = {
        "mlp": (55_000, 5000, 4000, 500, 8000, 4000),
        "cnn": (30_000, 2000, 1500, 300, 4000, 2000),
        "transformer": (5000, 1000, 500, 150, 600, 400),
    }[name]
    (x, y), (x_test, y_test) = fashion.load("train"), fashion.load("t10k")
    inputs = [x[:rows], x[-held_out:], x_test[:tested], digits(foreign)]
    options, prior = {}, None
    if name == "transformer":
        from transformers import AutoModel

        backbone = AutoModel.from_pretrained("facebook/dinov2-small").eval()

        @torch.no_grad()
        def tokens(images):
            pixels = functional.interpolate(images, 42, mode="bilinear").expand(-1, 3, -1, -1)
            parts = (backbone(part, output_hidden_states=True) for part in pixels.split(100))
            return torch.cat([part.hidden_states[-2] for part in parts])

        inputs = networks.kept("tokens", lambda: list(map(tokens, inputs)))
        net, options = LastBlock(backbone), {"batch_size": 64}
        start = {key: value.detach().clone() for key, value in net.named_parameters()}
        prior = {key: bnn.priors.Normal(0.05, loc=value) for key, value in start.items()}
    elif name == "mlp":
        inputs, net = [each.flatten(1) for each in inputs], networks.mlp(784, 400, 400, 10)
    else:
        net = networks.cnn()
    train = inputs[0], y[:rows]
    net = networks.trained(name, net, *train, steps=steps, **options)
    model = bnn.BNN(net, bnn.likelihoods.Categorical(), prior=prior)

    def moments():
        settings = {"batch_size": 128, "steps": svi_steps, "engine": "eager", "seed": 0} | options
        guide = bnn.svi(model, bnn.guides.MeanField(model), *train, **settings).guide
        means = {site: guide.loc(site).detach() for site in guide.sites}
        return means, {site: guide.scale(site).detach().square() for site in guide.sites}

    guide = bnn.from_moments(model, *networks.kept(f"{name}-mean-field", moments))
    held = (inputs[1], y[-held_out:]), (inputs[2], y_test[:tested])
    return Task(net, bnn.BNN(net, bnn.likelihoods.Categorical()), guide, train, *held, inputs[3])


def uci_task(folder, name, split):
    table = np.genfromtxt(folder / "uci" / f"{name}.csv", delimiter=",", skip_header=1)
    line = (folder / "uci" / f"{name}_test_rows.txt").read_text().splitlines()[split]
    tested = np.isin(np.arange(len(table)), np.array(line.replace(",", " ").split(), int))
    centre, spread = table[~tested].mean(0), table[~tested].std(0)
    table = torch.tensor((table - centre) / spread, dtype=torch.float32)
    rest = table[~tested][torch.randperm(int((~tested).sum()))]
    parts = rest[len(rest) // 7 :], rest[: len(rest) // 7], table[tested]
    train, validation, test = ((part[:, :-1], part[:, -1:]) for part in parts)
    net = networks.mlp(table.shape[1] - 1, 50, 1)
    networks.train(net, *train, steps=3000, lr=1e-2, loss=functional.mse_loss)
    model = bnn.BNN(net, bnn.likelihoods.Gaussian())
    guide = bnn.svi(
        model, bnn.guides.MeanField(model), *train, batch_size=256, steps=20_000, seed=0
    )
    foreign = test[0] + 2 * torch.randn_like(test[0])
    return Task(net, model, guide, train, validation, test, foreign, float(np.log(spread[-1])))


def contenders(task, counts):
    """Each is a posterior and the options of its `predict`."""
    single = {"method": "single_pass"}
    trained = dict(task.net.named_parameters())
    if task.test[1].is_floating_point():
        guide = task.guide.guide
        means = {site: guide.loc(site) for site in trained}
        means["noise_scale"] = guide.loc("noise_scale").exp()
        residuals = task.net(task.train[0]) - task.train[1]
        trained["noise_scale"] = residuals.square().mean().sqrt()
    else:
        means = task.guide.loc

    def point(values):
        draws = {site: value.detach()[None] for site, value in values.items()}
        return bnn.from_draws(task.model, draws)

    yield "trained network", point(trained), {}
    for label, subset in (("last-layer Laplace", "last_layer"), ("Laplace", "all")):
        fit = bnn.laplace(task.model, *task.train, subset=subset)
        if subset == "all":
            yield f"{label}, linearised", fit, {"method": "linearised"}
        yield f"{label}, single pass", fit, single
        yield f"{label}, single pass, calibrated", fit.calibrate(*task.validation), single
    yield "mean-field, its mean network", point(means), {}
    for draws in counts:
        yield f"mean-field, {draws:,} draw{'s' * (draws > 1)}", task.guide, {"draws": draws}
    yield "mean-field, single pass", task.guide, single
    yield "mean-field, single pass, calibrated", task.guide.calibrate(*task.validation), single


def scores(task, posterior, options):
    """Each test row's log density; the calibration error, accuracy or RMSE, AUROC and seconds."""
    x, y = task.test
    if options.get("method") == "single_pass":
        posterior.predict(x, **options)  # The first call records the network.
    prediction, seconds = timed(lambda: posterior.predict(x, seed=0, **options))
    foreign = posterior.predict(task.foreign, seed=0, **options)
    if prediction.is_classes:
        confidence, choice = prediction.probs.max(1)
        log_density = prediction.probs[range(len(y)), y].log()
        bins, misses = (confidence * 10).long().clamp_max(9), (choice == y).float() - confidence
        error, fit = torch.bincount(bins, misses).abs().sum() / len(y), (choice == y).float().mean()
        doubt = prediction.entropy, foreign.entropy
    else:
        log_density, levels = prediction.log_prob(y) - task.log_unit, torch.arange(1, 10) / 10
        error = ((prediction.cdf(y) < levels).float().mean(0) - levels).abs().mean()
        fit = (prediction.mean - y).square().mean().sqrt() * np.exp(task.log_unit)
        doubt = prediction.variance[:, 0], foreign.variance[:, 0]
    auroc = roc_auc_score([0] * len(x) + [1] * len(task.foreign), torch.cat(doubt))
    return log_density, [float(error), float(fit), auroc, seconds, posterior.variance_scale]


def report(name, tasks, counts):
    densities, others = defaultdict(list), defaultdict(list)
    for task in tasks:
        for label, posterior, options in contenders(task, counts):
            log_density, rest = scores(task, posterior, options)
            densities[label].append(log_density)
            others[label].append(rest)
    fit = "RMSE" if task.test[1].is_floating_point() else "accuracy"
    header(
        name, "log density", "less 100 draws", "calibration error", fit, "AUROC", "time", "scale"
    )
    for label, parts in densities.items():
        own = torch.cat(parts)
        gain = own - torch.cat(densities["mean-field, 100 draws"])
        *cells, seconds, _ = np.mean(others[label], 0)
        scale = np.median(others[label], 0)[-1]
        row(
            label,
            f"{own.mean():.3f}",
            f"{gain.mean():+.3f} ± {gain.std() / len(gain) ** 0.5:.3f}",
            *(f"{cell:.3f}" for cell in cells),
            duration(seconds),
            f"{scale:.2g}" if "calibrated" in label else "",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--most-draws", type=int, choices=(100, 1000), default=1000)
    options = parser.parse_args()
    counts = [count for count in (1, 10, 100, 1000) if count <= options.most_draws]
    torch.set_num_threads(1)
    for name in options.names:
        torch.manual_seed(0)
        if name in ("mlp", "cnn", "transformer"):
            report(name, [fashion_task(name)], counts)
        else:
            report(
                name,
                (uci_task(options.data, name, split) for split in range(options.splits)),
                counts,
            )


if __name__ == "__main__":
    main()
