"""The table from ATen operators to JAX. Importing a family's file enters its operators."""

from . import elementwise, gamma, indexing, layers, linalg, random, recurrent, reductions, shapes
from .table import OPERATORS, RANDOM

__all__ = [
    "OPERATORS",
    "RANDOM",
    "elementwise",
    "gamma",
    "indexing",
    "layers",
    "linalg",
    "random",
    "recurrent",
    "reductions",
    "shapes",
]
