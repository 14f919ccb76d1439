"""Distributions that Pyro lacks, and tools for those it has."""

from .scale_mixture import NormalScaleMixture

__all__ = ["NormalScaleMixture"]
