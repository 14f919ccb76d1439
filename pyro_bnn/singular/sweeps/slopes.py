"""Learning coefficients from a sweep's table, by least squares."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

LEVEL = 0.95


class Line(NamedTuple):
    slope: float = np.nan
    low: float = np.nan
    high: float = np.nan
    intercept: float = np.nan


def free_energy_line(cells: pd.DataFrame) -> Line:
    """The normalised free energy against log n."""
    cells = cells.dropna(subset="normalised_free_energy")
    if cells["n"].nunique() < 2:
        return Line()
    design = np.stack([np.log(cells["n"].to_numpy(float)), np.ones(len(cells))], 1)
    return _least_squares(design, cells["normalised_free_energy"].to_numpy())


def error_line(cells: pd.DataFrame) -> Line:
    """The generalisation error against 1/n, through the origin."""
    cells = cells.dropna(subset="generalisation_error")
    if cells.empty:
        return Line()
    design = 1 / cells[["n"]].to_numpy(float)
    return _least_squares(design, cells["generalisation_error"].to_numpy())


def _least_squares(design: np.ndarray, values: np.ndarray) -> Line:
    """The interval allows for a spread that changes with n (MacKinnon and White's HC3)."""
    inverse = np.linalg.pinv(design)
    slope, intercept = [*inverse @ values, 0.0][:2]
    free = 1 - np.einsum("ij,ji->i", design, inverse)
    if free.min() < 1e-9:  # The line passes through some cell whatever its value.
        return Line(slope, intercept=intercept)
    left_out = (values - design @ inverse @ values) / free
    error = np.linalg.norm(inverse[0] * left_out)
    margin = error * stdtrit(len(values) - design.shape[1], (1 + LEVEL) / 2)
    return Line(slope, slope - margin, slope + margin, intercept)
