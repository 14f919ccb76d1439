"""Bayesian neural networks in Pyro: compiled SVI and NumPyro's NUTS on one model.

Names load on first use, because importing Pyro alone takes a second or two.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__

if TYPE_CHECKING:
    from . import distributions, guides, singular
    from .compile.cache import cache_compilations
    from .diagnostics import classification
    from .diagnostics import figures as plots
    from .diagnostics.comparison import Comparison, compare
    from .diagnostics.correlation import Correlations, correlations
    from .diagnostics.signal import signal_propagation
    from .inference.laplace import laplace
    from .inference.nuts import nuts
    from .inference.svi import FitError, Interrupted, svi
    from .model import likelihoods, priors
    from .model.bnn import BNN
    from .posterior.base import Posterior
    from .posterior.ensemble import ensemble
    from .posterior.estimate import Estimate
    from .posterior.moments import from_moments
    from .posterior.prediction import Prediction
    from .posterior.saving import load, load_extra
    from .posterior.sources import from_draws, from_guide, prior

__all__ = [
    "BNN",
    "Comparison",
    "Correlations",
    "Estimate",
    "FitError",
    "Interrupted",
    "Posterior",
    "Prediction",
    "cache_compilations",
    "classification",
    "compare",
    "correlations",
    "distributions",
    "ensemble",
    "from_draws",
    "from_guide",
    "from_moments",
    "guides",
    "laplace",
    "likelihoods",
    "load",
    "load_extra",
    "nuts",
    "plots",
    "prior",
    "priors",
    "signal_propagation",
    "singular",
    "svi",
]

_MODULES = {
    "classification": "diagnostics.classification",
    "distributions": "distributions",
    "guides": "guides",
    "likelihoods": "model.likelihoods",
    "plots": "diagnostics.figures",
    "priors": "model.priors",
    "singular": "singular",
}
_HOMES = {
    "BNN": "model.bnn",
    "Comparison": "diagnostics.comparison",
    "Correlations": "diagnostics.correlation",
    "Estimate": "posterior.estimate",
    "FitError": "inference.svi",
    "Interrupted": "inference.svi",
    "Posterior": "posterior.base",
    "Prediction": "posterior.prediction",
    "cache_compilations": "compile.cache",
    "compare": "diagnostics.comparison",
    "correlations": "diagnostics.correlation",
    "ensemble": "posterior.ensemble",
    "from_draws": "posterior.sources",
    "from_guide": "posterior.sources",
    "from_moments": "posterior.moments",
    "laplace": "inference.laplace",
    "load": "posterior.saving",
    "load_extra": "posterior.saving",
    "nuts": "inference.nuts",
    "prior": "posterior.sources",
    "signal_propagation": "diagnostics.signal",
    "svi": "inference.svi",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f".{_MODULES[name]}", __name__)
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
