"""Variational families. Each is an ordinary Pyro guide; `Guide` is the base for your own."""

from .base import Guide
from .collapsed import Collapsed
from .dropout import Dropout
from .flow import Flow
from .full_covariance import FullCovariance
from .implicit import Implicit
from .mean_field import MeanField
from .per_unit import PerUnit
from .tilted import Tilted

__all__ = [
    "Collapsed",
    "Dropout",
    "Flow",
    "FullCovariance",
    "Guide",
    "Implicit",
    "MeanField",
    "PerUnit",
    "Tilted",
]
