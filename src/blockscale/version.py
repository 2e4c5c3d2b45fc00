"""Apart from the package's `__init__`, so that any layer may import it."""

__version__ = "0.1.0"
