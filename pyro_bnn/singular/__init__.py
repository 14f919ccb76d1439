"""Synthetic problems whose truth is known, singular ones above all."""

from .problem import Problem
from .problems import PROBLEMS, tanh

__all__ = ["PROBLEMS", "Problem", "tanh"]
