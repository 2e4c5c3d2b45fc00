"""The levels and scales that rounding with error feedback tries for a format, in all its kernels."""

from typing import Literal, NamedTuple

import numpy as np

from blockscale.formats.record import BlockFormat

MOST_CANDIDATES = 16


class Search(NamedTuple):
    """The candidates of each kind, by their number n:

    e4m3       the scale byte nearest to the group's peak / top, plus n - below
    e8m0       the power of two that puts the peak between levels 8 and 16, times 2^(n - below)
    symmetric  the scale that puts the group's extreme value at the level `places[n]`
    affine     the scale that spreads the group over `places[n]` steps, off centre by `shifts[n]` of them

    odd        the odd number of units that puts the group's peak nearest to `places[n]`

    In a block of several groups, an affine scale and offset, or an odd scale, then move by so many steps.
    """

    kind: Literal["e4m3", "e8m0", "symmetric", "affine", "odd"]
    candidates: int
    below: int
    low: int
    top: int
    levels: tuple[int, ...]  # none if they are all from `low` to `top`. Ties go down
    is_mirrored: bool  # then `levels` are magnitudes
    most: int  # units in the scale of such a group, which is signed if it is symmetric; else 0
    places: tuple[float, ...] = ()
    shifts: tuple[float, ...] = ()
    scale_moves: tuple[float, ...] = ()
    offset_moves: tuple[float, ...] = ()

    @property
    def table(self) -> np.ndarray:
        """Those four, as [4, candidate]."""
        columns = self.places, self.shifts, self.scale_moves, self.offset_moves
        return np.array([own or [0] * self.candidates for own in columns], np.float32)


def search_for(fmt: BlockFormat) -> Search:
    (lowest, top), levels = fmt.level_range, fmt.codebook
    is_even = len(levels) == top - lowest + 1
    is_mirrored = not is_even and all(-level in levels for level in levels)
    listed = () if is_even else tuple(level for level in levels if level >= 0 or not is_mirrored)
    most = (2**fmt.scale_bits >> (not fmt.has_offsets)) - 1 if fmt.scale_bits else 0
    rest = top, listed, is_mirrored, most
    if fmt.run_size > 1:
        moves = -2.0, -1.0, 0.0, 1.0, 2.0
        return Search("odd", len(moves), 0, lowest, top, (), False, 31, (float(top),) * len(moves), (), moves)
    if fmt.scale_type != "float16":
        candidates, below = (3, 1) if fmt.scale_type == "e8m0" else (6, 1) if is_even else (14, 5)
        # Not FP6's -32, which the CPU product of some forks reads as 0.
        return Search(fmt.scale_type, candidates, below, -top, *rest)
    low = max(lowest, -127)
    if fmt.has_offsets:
        table = _affine_table(top, is_coarse=0 < most < 16)
        return Search("affine", len(table[0]), 0, low, *rest, *table)
    if is_even:  # one side has a level more
        places = _spread(low + min(-low / 5, 12), low - 1.5)
    else:
        places = _spread(0.83 * low, 1.15 * low, 9) + _spread(0.88 * top, 1.2 * top, 7)
    return Search("symmetric", len(places), 0, low, *rest, places)


def _affine_table(top: int, is_coarse: bool) -> tuple[tuple[float, ...], ...]:
    if is_coarse:  # nearby fractions would all round to the same few multiples
        moves = [(scale, offset) for scale in (-1.0, 0.0, 1.0) for offset in (-2.0, -1.0, 0.0, 1.0, 2.0)]
        return (1.2 * top,) * len(moves), (), *zip(*moves, strict=True)
    # No two share a width or a shift, so they round the values in more different ways than a grid would.
    shifts = _spread(-0.45, 0.45)
    return _spread(top - top / 24, top + 1.2), tuple(shifts[7 * n % len(shifts)] for n in range(len(shifts)))


def _spread(first: float, last: float, count: int = MOST_CANDIDATES) -> tuple[float, ...]:
    return tuple(np.linspace(first, last, count, dtype=np.float32).tolist())


def panel_width(fmt: BlockFormat) -> int:
    """The columns that one call of a kernel rounds. A block of several groups is a whole panel."""
    return max(128, fmt.block_size)
