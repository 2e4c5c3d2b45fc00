"""Warnings are shown at once, and kept for the result and for a run that resumes."""

from pathlib import Path

from blockscale.progress import Observer


class HoldingWarnings(Observer):
    """Passes on all that calibration's stages say."""

    def __init__(self, caller: Observer) -> None:
        self._caller = caller
        self.warnings: list[str] = []

    def warned(self, message: str) -> None:
        self.warnings.append(message)
        if hasattr(self._caller, "warned"):  # one that is no subclass may not have it
            self._caller.warned(message)

    def noted(self, message: str) -> None:
        self._caller.noted(message)

    def working_in(self, folder: Path) -> None:
        self._caller.working_in(folder)

    def started(self, stage: str, done: int, total: int) -> None:
        self._caller.started(stage, done, total)

    def advanced(self, weights: int) -> None:
        self._caller.advanced(weights)
