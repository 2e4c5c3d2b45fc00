"""What this machine can do at most: read memory, and multiply and add."""

from collections.abc import Callable
from functools import partial

import numpy as np
from measuring import THREADS

from blockscale.simd.compiler import compile_kernel
from blockscale.simd.isa import active_isa
from blockscale.simd.loader import Kernel
from blockscale.simd.pool import parallel
from blockscale.simd.vector import (
    F32,
    I32,
    Ptr,
    load,
    multiply_add,
    pointer,
    prefetch,
    splat,
    stack,
    store,
    traced,
)

PAGE, SUMS, STEPS = 2**16, 12, 4096


def readers(data: np.ndarray) -> list[Callable[[], None]]:
    """With and without prefetching, since CPUs differ in which is faster."""

    def reading(ahead: int) -> Callable[..., None]:
        def read(start: int, stop: int, memory: Ptr, checksum: Ptr) -> None:
            total = splat(0, I32, 16)
            for offset in range(start * PAGE, stop * PAGE, 64):
                if ahead:
                    prefetch(memory + (offset + ahead))
                total ^= load(pointer(memory + offset, I32), 16)
            store(pointer(checksum, I32), total)

        return read

    return [_call(partial(reading, ahead), data.nbytes // PAGE, data) for ahead in (0, 4096)]


def multiplier(count: int) -> Callable[[], None]:
    """So many float32 multiply-adds, in registers."""
    lanes = active_isa().lanes

    @traced
    def step(sums: Ptr, x: Ptr) -> None:
        for i in range(SUMS):
            sums[i] = multiply_add(sums[i], x, x)

    def multiply(start: int, stop: int, inputs: Ptr, checksum: Ptr) -> None:
        sums = stack(SUMS)
        _copy(pointer(inputs, F32), sums)
        x = sums[0]
        for _ in range(start * STEPS, stop * STEPS):
            step(sums, x)
        store(pointer(checksum, F32), _total(sums))

    return _call(
        lambda: multiply, round(count / (SUMS * lanes * STEPS)), np.full(SUMS * lanes, 0.5, np.float32)
    )


@traced
def _copy(inputs: Ptr, sums: Ptr) -> None:
    for i in range(SUMS):
        sums[i] = load(inputs + i * active_isa().lanes)


@traced
def _total(sums: Ptr) -> object:
    return sum((sums[i] for i in range(1, SUMS)), sums[0])


def _call(build: Callable, items: int, data: np.ndarray) -> Callable[[], None]:
    kernel, checksum = Kernel(compile_kernel(build, active_isa()), active_isa()), np.zeros(16, np.int32)
    return lambda: parallel(kernel, items, data.ctypes.data, checksum.ctypes.data, threads=THREADS)
