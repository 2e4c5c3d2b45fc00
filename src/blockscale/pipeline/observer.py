"""How a caller follows a run."""

from pathlib import Path

from blockscale.pipeline.plan import Plan


class Observer:
    """Override what is of interest. Every call comes from the thread that started the run."""

    def planned(self, plan: Plan) -> None:
        """The plan, with its notes and warnings, is complete. Nothing has been written."""

    def noted(self, message: str) -> None:
        """Something to know before a long wait."""

    def working_in(self, folder: Path) -> None:
        """Calibration keeps its work here, for an interrupted run to resume from."""

    def started(self, stage: str, done: int, total: int) -> None:
        """A pass of `total` units of work begins. `done` is not 0 when an interrupted run is resumed."""

    def advanced(self, weights: int) -> None:
        """The current pass has finished so many more units: when it writes, they are weights."""
