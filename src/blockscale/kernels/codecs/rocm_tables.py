"""What ROCmFP4's search and codes come to for every bf16 magnitude, worked out by the reference.

A group's peak decides its window: the WINDOW scale bytes among which the best must be. Peaks are classed
by octave, and each class has a table of squared errors, in a fixed unit, with a row for each magnitude
and a column for each scale. Higher peaks are those of the last class, with every scale doubled.
"""

from typing import NamedTuple

import numpy as np

from blockscale.formats.rocm import LAST_SCALE, SCALES, RocmFormat

WINDOW, COLUMNS, OCTAVE = 16, 32, 128
LAST_CLASS = 0x3E12  # the bits of 0.1426, from which no scale in a window is subnormal
LEAST_PEAK = LAST_CLASS - 6 * OCTAVE
FULL = 2**16 - 1
# Of a window: its place in the class's first row; that row's magnitude; its first scale byte; and an error
# that every scale under it exceeds.
PLACE, FLOOR, FIRST, LIMIT = range(4)

_BELOW = 7  # scales under the one that just holds the peak


class Tables(NamedTuple):
    errors: np.ndarray  # uint16 [row, COLUMNS]
    windows: np.ndarray  # int32 [peak - LEAST_PEAK, 4]
    steps: np.ndarray  # uint16 [scale byte, 8, 2]: the last magnitude with each code, twice


def margin(fmt: RocmFormat) -> int:
    """By which two sums of errors can be in the wrong order: half a unit a term, and float32's rounding."""
    return fmt.group_size + 2


def tables_for(fmt: RocmFormat) -> Tables:
    errors, windows, rows = [], [], 0
    for lowest in range(LEAST_PEAK, LAST_CLASS + 1, OCTAVE):
        peaks = _values(lowest, lowest + OCTAVE)
        starts = fmt.nearest_scales(peaks / np.float32(fmt.top))
        firsts = np.maximum(starts - _BELOW, 1)
        # Under half the least scale all is level 0, which costs every scale the same.
        floor = int((SCALES[firsts[0]] / 2).view(np.uint32)) >> 16
        x, scales = _values(floor, lowest + OCTAVE)[:, None], firsts[0] + np.arange(COLUMNS)
        misses = x - np.take(fmt.levels, fmt.choose_codes(x, scales)) * SCALES[scales]
        unit = fmt.group_size / 2 * float(SCALES[starts[-1]]) ** 2 / FULL  # about four times a usual sum
        errors.append(np.rint(misses**2 / unit).clip(max=FULL))
        clipped = np.where(firsts > 1, (peaks - fmt.top * SCALES[firsts - 1]) ** 2 / unit, FULL).clip(
            max=FULL
        )
        places = rows * COLUMNS + firsts - firsts[0]
        windows.append(np.column_stack([places, np.full(OCTAVE, floor), firsts, clipped - margin(fmt)]))
        rows += len(x)
    return Tables(
        np.concatenate(errors).astype(np.uint16), np.concatenate(windows).astype(np.int32), _steps(fmt)
    )


def _steps(fmt: RocmFormat) -> np.ndarray:
    x = _values(0, (127 + 13) * OCTAVE)
    codes = (fmt.choose_codes(x, np.array(max(e, 1))) for e in range(LAST_SCALE + 1))  # 0 is never chosen
    lasts = [np.searchsorted(own, range(8), side="right") - 1 for own in codes]
    return np.array(lasts, np.uint16)[..., None].repeat(2, axis=2)


def _values(start: int, stop: int) -> np.ndarray:
    return (np.arange(start, stop, dtype=np.uint32) << 16).view(np.float32)
