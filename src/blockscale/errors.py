"""The exceptions for what a user can correct."""

from collections.abc import Iterator
from contextlib import contextmanager


class BlockscaleError(ValueError):
    """Bad input. The message names the file or argument, the cause and the remedy."""


class Refusal(BlockscaleError):
    """For where a caller may know a better remedy than the one that is given."""

    def __init__(self, cause: str, remedy: str = "") -> None:  # the first release's pickles give one text
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}" if self.remedy else self.cause


class ResumableError(BlockscaleError):
    """Neither the input nor the work so far is at fault, so that work is kept."""


def is_interruption(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, ResumableError) or not isinstance(error, Exception))


def first_line(error: BaseException, longest: int | None = 200) -> str:
    """Of a library's error, to quote in a message of ours."""
    return str(error).strip().partition("\n")[0][:longest] or type(error).__name__


@contextmanager
def reading(source: object) -> Iterator[None]:
    """The system's errors become ours."""
    try:
        yield
    except OSError as error:
        raise BlockscaleError(f"cannot read {source}: {error.strerror}") from error
