"""The levels and scales that rounding with error feedback tries for a format, in all its kernels."""

from typing import Literal, NamedTuple

from blockscale.formats.record import BlockFormat

HEADROOM = 1.15  # of a K block's units: feedback and the search move its groups' scales
LEAST_UNIT = 2.0**-24


class Search(NamedTuple):
    """The candidates of each kind, by their number n:

    e4m3       the scale byte nearest to the group's peak / top, plus n - below
    e8m0       the power of two that puts the peak between levels 8 and 16, times 2^(n - below)
    symmetric  the extreme value / (low + 1.25 - n / 4), which puts it on the side that has one more level
    affine     five widths, from top - 0.5 levels up in halves, each centred and a quarter step to either side
    """

    kind: Literal["e4m3", "e8m0", "symmetric", "affine"]
    candidates: int
    below: int
    low: int
    top: int
    levels: tuple[int, ...]  # none if they are all from `low` to `top`. Ties go down
    is_mirrored: bool  # then `levels` are magnitudes
    most: int  # units in the scale of a K block's group, which is signed unless it has an offset; else 0


def search_for(fmt: BlockFormat) -> Search:
    (lowest, top), levels = fmt.level_range, fmt.codebook
    is_even = len(levels) == top - lowest + 1
    is_mirrored = not is_even and all(-level in levels for level in levels)
    listed = () if is_even else tuple(level for level in levels if level >= 0 or not is_mirrored)
    most = (2**fmt.scale_bits >> (not fmt.has_offsets)) - 1 if fmt.scale_bits else 0
    rest = top, listed, is_mirrored, most
    if fmt.scale_type == "float16":
        low = max(lowest, -127)
        return (
            Search("affine", 15, 0, low, *rest) if fmt.has_offsets else Search("symmetric", 12, 0, low, *rest)
        )
    candidates, below = (3, 1) if fmt.scale_type == "e8m0" else (6, 1) if is_even else (14, 5)
    # Not FP6's -32, which the CPU product of some forks reads as 0.
    return Search(fmt.scale_type, candidates, below, -top, *rest)


def panel_width(fmt: BlockFormat) -> int:
    """The columns that one call of a kernel rounds. A K block is a whole panel."""
    return max(128, fmt.block_size)
