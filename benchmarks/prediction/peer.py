"""Laplace's method beside laplace-torch, in one process: `make bench-laplace`."""

import warnings
from functools import partial

import torch
from laplace import Laplace
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_bnn as bnn

from .. import fashion
from . import networks
from .report import duration, header, race, row, timed

STRUCTURES = {"diagonal": "diag", "kronecker": "kron", "full": "full"}
ROWS = 10_000


def theirs(net, x, y, structure, subset="all", precision=1.0, batch_size=500):
    fit = Laplace(net, "classification", subset, STRUCTURES[structure], prior_precision=precision)
    fit.fit(DataLoader(TensorDataset(x, y), batch_size))
    return fit


def lifted(net):
    return bnn.BNN(net, bnn.likelihoods.Categorical())


def imported(net, fit, structure):
    """A laplace-torch fit of all weights, as one of our posteriors."""
    make, tensors = (
        partial(bnn.from_moments, lifted(net), net, linearise=True),
        dict(net.named_parameters()),
    )
    if structure == "full":
        return make(covariance=fit.posterior_covariance)
    if structure == "diagonal":
        parts = fit.posterior_variance.split([value.numel() for value in tensors.values()])
        return make({n: part.view_as(tensors[n]) for n, part in zip(tensors, parts, strict=True)})
    precision, blocks = fit.posterior_precision, {}
    for name, bases, values, damping in zip(
        tensors,
        precision.eigenvectors,
        precision.eigenvalues,
        precision.deltas.expand(len(tensors)),
        strict=True,
    ):
        if len(bases) == 2:
            blocks[name] = (*bases, 1 / (torch.outer(*values) + damping))
        else:
            blocks[name] = bases[0] / (values[0] + damping) @ bases[0].T
    return make(covariance=blocks)


def distance(a, b):
    return f"{(a - b).norm() / b.norm():.0e}"


def curvature():
    """Their Kronecker blocks keep weights and biases apart, so each tensor is compared alone."""
    header("small network", "structure", "curvature", "logit covariance after `from_moments`")
    x, y = (part[:200] for part in fashion.load("train"))
    x = nn.functional.avg_pool2d(x, 4).double()
    small = {
        "MLP": nn.Sequential(nn.Flatten(), networks.mlp(49, 8, 10, activation=nn.Tanh)),
        "CNN": nn.Sequential(nn.Conv2d(1, 3, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(27, 10)),
    }
    for name, net in small.items():
        net = networks.train(net.double(), x, y, steps=200, lr=1e-2)
        sizes = [value.numel() for value in net.parameters()]
        for structure in STRUCTURES:
            fit = theirs(net, x, y, structure)
            ours = bnn.laplace(lifted(net), x, y, structure=structure, prior_precision=1.0)
            own = ours.covariance().inverse() - torch.eye(sum(sizes))
            other = fit.H.diag() if structure == "diagonal" else fit.H
            if structure == "kronecker":
                other = fit.H_facs.to_matrix()
                own = own * torch.block_diag(*(torch.ones(size, size) for size in sizes))
            roots = imported(net, fit, structure).predict(x[:20])._outputs[0].roots
            expected = fit._glm_predictive_distribution(x[:20])[1]
            row(name, structure, distance(own, other), distance(roots[0].covariance, expected))


def tuned(net, x, y, structure, subset, batch_size):
    fit = theirs(net, x, y, structure, subset, batch_size=batch_size)
    fit.optimize_prior_precision(pred_type="glm", method="marglik")
    return fit


def speed():
    (x, y), (x_test, y_test) = fashion.load("train"), fashion.load("t10k")
    validation = x[-2000:].flatten(1), y[-2000:]
    x, x_test, y_test = x.flatten(1)[:ROWS], x_test.flatten(1)[:1000], y_test[:1000]
    y = y[:ROWS]
    net = networks.trained("peer", networks.mlp(784, 100, 100, 10), x, y, steps=2000)
    header("fit", "rows", "pyro-bnn, tuned", "laplace-torch, untuned", "laplace-torch, tuned")
    for structure, subset, rows, batches in (
        ("kronecker", "all", ROWS, (250, 2000)),
        ("diagonal", "all", 200, (10, 50)),
        ("kronecker", "last_layer", ROWS, (250, 2000)),
        ("full", "last_layer", 2000, (100, 500)),
    ):
        given = x[:rows], y[:rows]
        calls = {
            "ours": partial(bnn.laplace, lifted(net), *given, structure=structure, subset=subset)
        }
        calls |= {n: partial(theirs, net, *given, structure, subset, batch_size=n) for n in batches}
        times = race(calls, rounds=3)
        best = min(batches, key=times.get)
        whole = timed(partial(tuned, net, *given, structure, subset, best))[1]
        row(
            f"{structure}, {subset}",
            f"{rows:,}",
            *map(duration, (times["ours"], times[best], whole)),
        )

    ours = bnn.laplace(lifted(net), x, y)
    fit = theirs(net, x, y, "kronecker", precision=ours.prior_precision)
    single = {"method": "single_pass"}
    predictors = {
        "laplace-torch, linearised": lambda x: torch.cat([fit(part) for part in x.split(16)]),
        "its fit, linearised here": predictor(imported(net, fit, "kronecker")),
        "its fit, single pass here": predictor(imported(net, fit, "kronecker"), **single),
        "linearised": predictor(ours),
        "single pass": predictor(ours, **single),
        "single pass, calibrated": predictor(ours.calibrate(*validation)),
        "single pass, full covariance": predictor(ours, covariance="full", **single),
        "trained network": lambda x: net(x).softmax(-1).detach(),
    }
    header("Kronecker, all layers", "log density", "accuracy", "1 row", "256 rows")
    for name, predict in predictors.items():
        probs = predict(x_test)
        rounds = 1 if name.startswith("laplace-torch") else 5
        times = race({rows: partial(predict, x_test[:rows]) for rows in (1, 256)}, rounds=rounds)
        log_density, accuracy = probs[range(1000), y_test].log(), probs.argmax(1) == y_test
        row(
            name,
            f"{log_density.mean():.3f}",
            f"{accuracy.float().mean():.3f}",
            *map(duration, times.values()),
        )


def predictor(posterior, **options):
    return lambda x: posterior.predict(x, **options).probs


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    curvature()
    speed()
