"""Means and variances, carried through a traced graph. It knows nothing of Pyro."""
