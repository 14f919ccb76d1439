"""Monte Carlo dropout: the guide, and the masks that it puts into the model."""

from .guide import Dropout

__all__ = ["Dropout"]
