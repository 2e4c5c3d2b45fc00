"""NumPy's memory, as kernels are given it."""

import numpy as np


def address_of(array: np.ndarray | None) -> int:
    return 0 if array is None else array.ctypes.data


def aligned_bytes(size: int) -> np.ndarray:
    """Uninitialised, from the start of a cache line."""
    memory = np.empty(size + 64, np.uint8)
    start = -address_of(memory) % 64
    return memory[start : start + size]
