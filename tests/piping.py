"""Input as a shell's `<(command)` gives it."""

import os
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Thread


@contextmanager
def piped(data, endless=False):
    """The path of a pipe that gives these bytes."""
    reader, writer = os.pipe()

    def write():
        with suppress(BrokenPipeError), os.fdopen(writer, "wb") as pipe:
            while pipe.write(data) and endless:
                pass

    Thread(target=write, daemon=True).start()
    try:
        yield Path(f"/dev/fd/{reader}")
    finally:
        os.close(reader)
