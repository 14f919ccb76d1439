"""Bayesian neural networks in Pyro: compiled SVI and NumPyro's NUTS on one model.

Names load on first use, because importing Pyro alone takes a second or two.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import distributions, guides, singular
    from .diagnostics.comparison import Comparison, compare
    from .inference.laplace import laplace
    from .inference.nuts import nuts
    from .inference.svi import FitError, svi
    from .model import likelihoods, priors
    from .model.bnn import BNN
    from .posterior.base import Posterior
    from .posterior.estimate import Estimate
    from .posterior.moments import from_moments
    from .posterior.prediction import Prediction
    from .posterior.sources import from_draws, from_guide, prior

__all__ = [
    "BNN",
    "Comparison",
    "Estimate",
    "FitError",
    "Posterior",
    "Prediction",
    "compare",
    "distributions",
    "from_draws",
    "from_guide",
    "from_moments",
    "guides",
    "laplace",
    "likelihoods",
    "nuts",
    "prior",
    "priors",
    "singular",
    "svi",
]

_MODULES = {
    "distributions": "distributions",
    "guides": "guides",
    "likelihoods": "model.likelihoods",
    "priors": "model.priors",
    "singular": "singular",
}
_HOMES = {
    "BNN": "model.bnn",
    "Comparison": "diagnostics.comparison",
    "Estimate": "posterior.estimate",
    "FitError": "inference.svi",
    "Posterior": "posterior.base",
    "Prediction": "posterior.prediction",
    "compare": "diagnostics.comparison",
    "from_draws": "posterior.sources",
    "from_guide": "posterior.sources",
    "from_moments": "posterior.moments",
    "laplace": "inference.laplace",
    "nuts": "inference.nuts",
    "prior": "posterior.sources",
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
