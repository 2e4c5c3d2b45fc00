"""The exceptions for what a user can correct."""


class BlockscaleError(ValueError):
    """Bad input. The message names the file or argument, the cause and the remedy."""


class ResumableError(BlockscaleError):
    """Neither the input nor the work so far is at fault, so that work is kept."""


def is_interruption(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, ResumableError) or not isinstance(error, Exception))
