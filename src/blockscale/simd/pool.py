"""Runs a kernel on several threads, at a cost of a few microseconds a call.

The helpers are Python threads that spin in compiled code for a moment after each job, then sleep.
"""

import os
import threading

import numpy as np

from blockscale.simd.cache import load_kernel
from blockscale.simd.isa import host_isas
from blockscale.simd.loader import Kernel
from blockscale.simd.threads import default_threads

_CHUNKS_PER_THREAD = 8  # enough to even out a thread that starts late


def parallel(
    kernel: Kernel, items: int, *arguments: int | float, grain: int = 1, threads: int | None = None
) -> None:
    """Call `kernel(start, stop, *arguments)` over 0..items, in chunks that are multiples of `grain`.

    A grain should be worth about ten microseconds. The kernel's results must not depend on the chunks.
    If another Python thread has the pool, the caller does all the work itself.
    """
    threads = 1 if items <= grain else min(threads or default_threads(), -(-items // grain))
    if threads == 1 or not _pool.lock.acquire(blocking=False):
        kernel.function(0, items, *arguments)
        return
    try:
        chunk = max(1, items // (grain * threads * _CHUNKS_PER_THREAD)) * grain
        _pool.run(threads - 1, kernel.range_address, kernel.range_arguments.pack(*arguments), items, chunk)
    finally:
        _pool.lock.release()


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._memory = np.zeros(64, np.int64)
        self._board = -(-self._memory.ctypes.data // 128) * 128
        self._alarms: list[threading.Event] = []  # set while its helper is awake

    def run(self, helpers: int, function: int, arguments: bytes, items: int, chunk: int) -> None:
        while len(self._alarms) < helpers:
            self._hire()
        for alarm in self._alarms[:helpers]:
            if not alarm.is_set():
                alarm.set()
        self._post(self._board, helpers, function, arguments, items, chunk)

    def _hire(self) -> None:
        portable = host_isas()["portable"]
        self._post = load_kernel("simd.dispatch:poster", isa=portable).function
        arguments = load_kernel("simd.dispatch:helper", isa=portable), len(self._alarms), threading.Event()
        threading.Thread(target=self._help, args=arguments, name="blockscale", daemon=True).start()
        self._alarms.append(arguments[2])

    def _help(self, help_until_idle: Kernel, number: int, alarm: threading.Event) -> None:
        while True:
            alarm.wait()
            help_until_idle(self._board, number)
            alarm.clear()
            if self.lock.locked():  # a job came while this helper was on its way to sleep
                help_until_idle(self._board, number)


def _new_pool() -> None:
    global _pool
    _pool = _Pool()


_pool = _Pool()
os.register_at_fork(after_in_child=_new_pool)  # a child has no helpers
