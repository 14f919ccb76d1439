"""Tools that build the manual and check the distributions. They are not installed."""
