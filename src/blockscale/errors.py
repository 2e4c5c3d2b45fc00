"""The one exception for input that a user can correct."""


class BlockscaleError(ValueError):
    """Bad input. The message names the file or argument, the cause and the remedy."""
