"""The quantities that inference optimises or samples, written once in torch."""
