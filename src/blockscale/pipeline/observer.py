"""How a caller follows a run."""

from blockscale.pipeline.plan import Plan


class Observer:
    """Override what is of interest. Every call comes from the thread that started the run."""

    def planned(self, plan: Plan) -> None:
        """The plan, with its notes and warnings, is complete. Nothing has been written."""

    def started(self, stage: str, done: int, total: int) -> None:
        """A pass over `total` weights begins. `done` is not 0 when an interrupted run is resumed."""

    def advanced(self, weights: int) -> None:
        """The current pass has finished so many more weights."""
