"""NumPy's memory, as kernels are given it."""

import threading

import numpy as np

_local = threading.local()


def address_of(array: np.ndarray | None) -> int:
    return 0 if array is None else array.ctypes.data


def aligned_bytes(size: int) -> np.ndarray:
    """Uninitialised, from the start of a cache line."""
    memory = np.empty(size + 64, np.uint8)
    start = -address_of(memory) % 64
    return memory[start : start + size]


def scratch_address(size: int) -> int:
    """This thread's scratch memory. It is kept, since fresh pages would cost more than a small product."""
    if getattr(_local, "size", -1) < size:
        _local.memory = aligned_bytes(size)
        _local.size, _local.address = size, address_of(_local.memory)
    return _local.address
