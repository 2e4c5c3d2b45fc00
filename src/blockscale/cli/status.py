"""Progress and warnings on stderr, for the commands that run a model."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from blockscale.cli.progress import COMPILING, can_show_bar, new_bar
from blockscale.cli.text import say, warn
from blockscale.simd.cache import on_compile

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 1  # a shorter stage gets no bar


class Status:
    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._told_of_compiling = False

    def stage(self, name: str) -> Callable[[int, int], None]:
        self.clear()
        began = time.monotonic()
        visible = can_show_bar()

        def advance(done: int, total: int) -> None:
            if not visible or time.monotonic() - began < _QUIET_SECONDS:
                return
            if not self._bar:
                self._bar = new_bar()
                self._bar.add_task(name)
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], completed=done, total=total)

        return advance

    def warn(self, message: str) -> None:
        self.clear()
        warn(message)

    def compiling(self, _label: str) -> None:
        if not self._told_of_compiling:
            self._told_of_compiling = True
            self.clear()
            say(COMPILING, err=True)

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


@contextmanager
def shown_status() -> Iterator[Status]:
    status = Status()
    try:
        with on_compile(status.compiling):
            yield status
    finally:
        status.clear()
