"""Fit methods over sizes and seeds, and read their learning coefficients off the results."""
