"""Benchmarks of single-pass prediction and Laplace's method. Each runs on one thread."""
