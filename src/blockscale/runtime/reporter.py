"""How a long job tells its caller of progress and warnings."""

from typing import Protocol

from blockscale.runtime.engine import Progress


class Reporter(Protocol):
    def stage(self, name: str) -> Progress:
        """Begin a stage. The result is called with the work done and its total."""

    def warn(self, message: str) -> None: ...
