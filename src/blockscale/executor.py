"""Where independent pieces of work run."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

# Tasks in flight for each thread. Waiting tasks hold no tensor data, and a deep queue keeps the
# other threads busy while one works through a slow slab at its head.
_QUEUE_DEPTH = 32


class Executor(Protocol):
    def check_inputs(self, paths: Sequence[Path]) -> None:
        """Refuse files that the work could not read, where it will run."""

    def map(self, work: Callable[[Item], Outcome], items: Iterable[Item]) -> Generator[Outcome]:
        """Outcomes in the order of `items`, which are drawn only a little ahead of the work.

        Once the generator has ended or been closed, no work is still running.
        """


@dataclass(frozen=True)
class Threads:
    count: int

    def check_inputs(self, paths: Sequence[Path]) -> None:
        pass

    def map(self, work: Callable[[Item], Outcome], items: Iterable[Item]) -> Generator[Outcome]:
        pool = ThreadPoolExecutor(self.count, "blockscale")
        in_flight: deque[Future[Outcome]] = deque()
        try:
            for item in items:
                in_flight.append(pool.submit(work, item))
                while in_flight and (in_flight[0].done() or len(in_flight) >= _QUEUE_DEPTH * self.count):
                    yield in_flight.popleft().result()
            while in_flight:
                yield in_flight.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


class InTurn:
    """On the caller's thread."""

    def check_inputs(self, paths: Sequence[Path]) -> None:
        pass

    def map(self, work: Callable[[Item], Outcome], items: Iterable[Item]) -> Generator[Outcome]:
        yield from map(work, items)
