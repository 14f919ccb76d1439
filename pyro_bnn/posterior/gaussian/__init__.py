"""Prediction without sampling weights, for posteriors whose weights are Gaussian."""
