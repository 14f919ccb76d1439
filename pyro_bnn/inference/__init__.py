"""The methods that turn a model and data into a `Posterior`."""
