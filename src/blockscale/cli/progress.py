"""A run as a person sees it on stderr: notes and warnings first, then a bar if that is a terminal."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from blockscale.cli.text import say, warn
from blockscale.errors import is_interruption
from blockscale.files.staging.output import work_folder
from blockscale.planning.plan import OutputPlan
from blockscale.progress import Observer
from blockscale.simd.cache import on_compile

if TYPE_CHECKING:
    from rich.progress import Progress

COMPILING = "note: compiling kernels for this CPU; later runs reuse them"


class TerminalObserver(Observer):
    def __init__(self) -> None:
        self.warnings_shown = 0
        self.work_folder: Path | None = None
        self._bar: Progress | None = None
        self._told_of_compiling = False

    def planned(self, plan: OutputPlan) -> None:
        self.close()
        for note in plan.notes:
            say(f"note: {note}", err=True)
        for warning in plan.warnings:
            warn(warning)
        self.warnings_shown = len(plan.warnings)
        self.work_folder = self.work_folder or work_folder(plan.shards[0].path)

    def noted(self, message: str) -> None:
        self.close()
        say(f"note: {message}", err=True)

    def working_in(self, folder: Path) -> None:
        self.work_folder = folder

    def started(self, stage: str, done: int, total: int) -> None:
        self.close()
        if done:
            say(f"note: resuming an interrupted run at {done / total:.0%}", err=True)
        if can_show_bar():
            self._bar = new_bar()
            self._task = self._bar.add_task(stage, total=total, completed=done)
            self._bar.start()

    def advanced(self, weights: int) -> None:
        if self._bar:
            self._bar.advance(self._task, weights)

    def compiling(self, _label: str) -> None:
        if not self._told_of_compiling:
            self._told_of_compiling = True
            if self._bar:
                self._bar.console.print(COMPILING, highlight=False)
            else:
                say(COMPILING, err=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


@contextmanager
def shown_progress() -> Iterator[TerminalObserver]:
    observer = TerminalObserver()
    try:
        with on_compile(observer.compiling):
            yield observer
    except BaseException as error:
        observer.close()
        folder = observer.work_folder
        if is_interruption(error) and folder and folder.exists():
            say(f"note: repeat the command to resume, or delete {folder}", err=True)
        raise
    observer.close()


def can_show_bar() -> bool:
    return sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def new_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    return Progress(
        "{task.description}",
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(compact=True),
        "left",
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    )
