"""Singular learning: problems whose truth is known, and estimates of the learning coefficient."""

from .coefficient import learning_coefficient, wbic
from .contours import plot_two_weight
from .local import local_learning_coefficient
from .problem import Problem
from .problems import PROBLEMS, deep_linear, reduced_rank, relu, tanh, two_weight
from .quadrature import two_weight_density, two_weight_free_energy
from .sweeps.method import Method
from .sweeps.result import Sweep
from .sweeps.run import sweep

__all__ = [
    "PROBLEMS",
    "Method",
    "Problem",
    "Sweep",
    "deep_linear",
    "learning_coefficient",
    "local_learning_coefficient",
    "plot_two_weight",
    "reduced_rank",
    "relu",
    "sweep",
    "tanh",
    "two_weight",
    "two_weight_density",
    "two_weight_free_energy",
    "wbic",
]
