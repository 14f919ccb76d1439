"""Studies that take too long for the tests."""
