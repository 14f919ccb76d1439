"""Run a torch function in XLA: record it, translate it to JAX, and check it against torch.

This layer knows nothing of Bayes. `compile_function` in `function.py` is its entry point; importing
that imports JAX, so the names here are only those that eager code needs too.
"""

from .graph import CompileError

__all__ = ["CompileError"]
