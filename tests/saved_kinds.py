"""One small posterior of each kind. Run this file to save those that tests/saved/ lacks.

The files there are what a release wrote, and every later release must open them. So once
released, neither a file nor its model below may change: a new format adds a folder.
"""

import json
import sys
import warnings
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import autoguide
from torch import nn
from torch.distributions import constraints

import pyro_bnn as bnn

FOLDER = Path(__file__).parent / "saved"
X = torch.arange(24.0).mul(1.7).sin().reshape(12, 2)
Y = X[:, 0] - X[:, 1] + 0.3 * torch.arange(12.0).cos()
NEW = torch.tensor([[0.5, -1.0], [0.0, 0.3], [2.0, 1.0]])


def network(scale=None, *, width=3, activation=nn.Tanh, prior=None):
    net = nn.Sequential(nn.Linear(2, width), activation(), nn.Linear(width, 1))
    return bnn.BNN(net, bnn.likelihoods.Gaussian(scale), prior=prior)


fixed_noise = partial(network, 0.5)


def line(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
    pyro.deterministic("slope", w.sum())
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(x @ w, scale), obs=y)


def long_line(x, y=None):
    """Just too many weights for a dense head of `Implicit`."""
    w = pyro.sample("w", dist.Normal(0.0, 0.02).expand([2, 2049]).to_event(2))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(x @ w.sum(1), 0.5), obs=y)


def learning():
    """It has a constrained `pyro.param`, and a module with weights and buffers."""
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        scale = pyro.param("scale", torch.tensor(1.0), constraint=constraints.positive)
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(pyro.module("net", net)(x) @ w, scale), obs=y)

    return model


def own_guide(x, y=None):
    spread = pyro.param("spread", torch.full((2,), 0.1), constraint=constraints.positive)
    pyro.sample("w", dist.Normal(pyro.param("loc", torch.randn(2)), spread).to_event(1))
    pyro.sample("scale", dist.LogNormal(pyro.param("log_scale", torch.zeros(())), 0.1))


def guide_list(model):
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoDelta(pyro.poutine.block(model, hide=["w"])))
    guide.append(autoguide.AutoNormal(pyro.poutine.block(model, hide=["scale"])))
    return guide


def fitted(family, **options):
    def fit(model):
        guide = family(model, **options)
        return bnn.svi(model, guide, X, Y, steps=4, lr=0.05, engine="eager", seed=0)

    return fit


def nuts(model):
    with warnings.catch_warnings(action="ignore"):
        return bnn.nuts(model, X, Y, chains=2, warmup=30, draws=20, seed=0)


def scored(model):
    posterior = fitted(bnn.guides.MeanField)(model)
    posterior.free_energy(draws=50, seed=0)
    return posterior


def draws(model, **options):
    return bnn.from_draws(model, bnn.prior(model, X).sample(4, seed=0), **options)


def moments(model):
    mean = {name: value[0] for name, value in bnn.prior(model, X).sample(1, seed=0).items()}
    factors = torch.eye(3) + 0.2, 0.01 * torch.eye(3) + 0.002
    covariance = {("0.weight", "0.bias"): factors, "2.weight": 0.1 * torch.eye(3) + 0.03}
    return bnn.from_moments(model, mean, {"2.bias": 0.1}, covariance=covariance)


def laplace(**options):
    return lambda model: bnn.laplace(model, X, Y, **options)


def trained_dropout(model):
    guide = bnn.guides.Dropout(model, p=0.2, init_loc={"noise_scale": 0.3})
    return bnn.from_guide(model, guide)


def stock(family):
    """Set up under stock Pyro, and handed over without its data."""

    def fit(model):
        guide = family(model)
        with pyro.get_param_store().scope():
            optimizer = pyro.optim.Adam({"lr": 0.1})
            pyro.infer.SVI(model, guide, optimizer, pyro.infer.Trace_ELBO()).step(X, Y)
            return bnn.from_guide(model, guide)

    return fit


def ensemble(model):
    point = fitted(autoguide.AutoDelta)(model)
    inner = bnn.ensemble([draws(model, data=(X, Y)), laplace()(model)])
    return bnn.ensemble([point, inner])


class Kind(NamedTuple):
    model: Callable
    """Makes the model, with new random weights."""
    fit: Callable
    guide: Callable | None = None


def plain():
    return line


guides, FLOW = bnn.guides, {"couplings": 4, "width": 2}
KINDS = {
    "mean_field": Kind(network, scored),
    "per_unit": Kind(network, fitted(guides.PerUnit)),
    "per_unit_widest": Kind(partial(network, width=64), fitted(guides.PerUnit)),
    "per_unit_too_wide": Kind(partial(network, width=65), fitted(guides.PerUnit)),
    "full_covariance": Kind(network, fitted(guides.FullCovariance)),
    "tilted": Kind(network, fitted(guides.Tilted)),
    "tilted_normal": Kind(network, fitted(guides.Tilted, tilt=dist.Normal(0.1, 0.2))),
    "implicit": Kind(network, fitted(guides.Implicit, latent=3, width=2)),
    "implicit_matrix": Kind(lambda: long_line, fitted(guides.Implicit, width=2)),
    "flow_spline": Kind(plain, fitted(guides.Flow, transform="spline", **FLOW)),
    "flow_truncated": Kind(
        plain, fitted(guides.Flow, base="truncated_generalized_gamma", couplings=0)
    ),
    "flow": Kind(plain, fitted(guides.Flow, base="generalized_gamma", **FLOW)),
    "flow_unanchored": Kind(plain, fitted(guides.Flow, anchored=False, **FLOW)),
    "collapsed": Kind(network, fitted(guides.Collapsed)),
    "collapsed_per_unit": Kind(network, fitted(guides.Collapsed, inner=guides.PerUnit)),
    "collapsed_flow": Kind(network, fitted(guides.Collapsed, inner=partial(guides.Flow, **FLOW))),
    "dropout": Kind(network, fitted(guides.Dropout, p={"2.*": 0.3})),
    "trained_dropout": Kind(network, trained_dropout),
    "auto_normal": Kind(network, fitted(autoguide.AutoNormal)),
    "auto_low_rank": Kind(plain, fitted(autoguide.AutoLowRankMultivariateNormal, rank=1)),
    "auto_messenger": Kind(plain, fitted(autoguide.AutoNormalMessenger)),
    "auto_list": Kind(plain, fitted(guide_list)),
    "own_guide": Kind(plain, fitted(lambda model: own_guide), own_guide),
    "learned": Kind(learning, fitted(guides.MeanField)),
    "from_guide": Kind(plain, stock(guides.MeanField)),
    "from_autoguide": Kind(plain, stock(autoguide.AutoMultivariateNormal)),
    "nuts": Kind(plain, nuts),
    "from_draws": Kind(network, draws),
    "from_moments": Kind(fixed_noise, moments),
    "laplace_diagonal": Kind(network, laplace(structure="diagonal", subset="last_layer")),
    "laplace_kronecker": Kind(network, laplace()),
    "laplace_full": Kind(plain, laplace(structure="full")),
    "calibrated": Kind(fixed_noise, lambda model: laplace()(model).calibrate(X, Y + 0.5)),
    "prior": Kind(plain, lambda model: bnn.prior(model, X)),
    "ensemble": Kind(network, ensemble),
}


def fit(name):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return KINDS[name].fit(KINDS[name].model())


def load(name, path, **options):
    return bnn.load(path, KINDS[name].model(), guide=KINDS[name].guide, **options)


def answers(posterior):
    """Seeded draws and predictions, as lists."""
    prediction = posterior.predict(NEW, draws=8, seed=1)
    found = {"mean": prediction.mean, "variance": prediction.variance}
    found["function"] = posterior.functions(2, seed=2)[1](NEW)
    if posterior.diagnostics.method != "ensemble":
        found |= {f"draws of {n}": v for n, v in posterior.sample(2, seed=3).items()}
    return {name: value.flatten()[:200].tolist() for name, value in found.items()}


def facts(posterior):
    """All that is stored and not computed again, as JSON."""
    found = {"diagnostics": asdict(posterior.diagnostics), "chains": posterior.chains}
    found["history"] = None if posterior.history is None else posterior.history.to_dict("list")
    found["prediction"] = posterior.default_method, posterior.variance_scale
    for name in ("prior_precision", "log_evidence"):
        found[name] = getattr(posterior, name, None)
    found["estimates"] = [[*key, *value] for key, value in posterior._estimates.known.items()]
    return json.dumps(found)


if __name__ == "__main__":
    from pyro_bnn.posterior.saving import VERSION

    folder = FOLDER / f"version_{VERSION}"
    folder.mkdir(exist_ok=True)
    for name in sys.argv[1:] or [n for n in KINDS if not (folder / f"{n}.safetensors").exists()]:
        posterior = fit(name)
        if name == "nuts":
            posterior.free_energy(draws=50, seed=0)
        expected = {"answers": answers(posterior), "facts": facts(posterior)}
        posterior.save(folder / f"{name}.safetensors", extra=expected)
        print("wrote", name)
