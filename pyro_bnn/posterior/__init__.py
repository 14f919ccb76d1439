"""Results: posteriors, their predictions, and their export to ArviZ."""
