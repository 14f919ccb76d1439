"""The implicit guide: its generator, its entropy, and the bound that scores it."""

from .guide import Implicit

__all__ = ["Implicit"]
