"""Variational families. Each is an ordinary Pyro guide; `Guide` is the base for your own."""

from .base import Guide
from .mean_field import MeanField

__all__ = ["Guide", "MeanField"]
