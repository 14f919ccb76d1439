"""The release, which the build and saved files read."""

__version__ = "0.1.0"
