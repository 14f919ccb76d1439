"""Distributions that Pyro lacks, and tools for those it has."""

from .generalized_gamma import GeneralizedGamma, TruncatedGeneralizedGamma
from .scale_mixture import NormalScaleMixture

__all__ = ["GeneralizedGamma", "NormalScaleMixture", "TruncatedGeneralizedGamma"]
