"""Addressing scale arrays, and the kernel that moves scales from one layout to another."""

from collections.abc import Callable

from blockscale.formats.microscaling import TILE_BLOCKS, TILE_LINES
from blockscale.simd.vector import I64, Ptr, Vec, minimum, pointer, traced

ScaleStrides = tuple[Vec, ...]  # the fields of a ScaleLayout


@traced
def read_layout(p: Ptr) -> ScaleStrides:
    return tuple(pointer(p, I64)[i] for i in range(5))


@traced
def scale_offset(layout: ScaleStrides, line: Vec, block: Vec) -> Vec:
    digits = line // TILE_LINES, line % TILE_LINES // 32, line % 32, block // TILE_BLOCKS, block % TILE_BLOCKS
    first, *others = (stride * digit for stride, digit in zip(layout, digits, strict=True))
    return sum(others, first)


def scale_mover() -> Callable[..., None]:
    def move(
        start: int, stop: int, source: Ptr, source_layout: Ptr, target: Ptr, target_layout: Ptr, blocks: int
    ) -> None:
        """Lines start..stop, from a multiple of 32. Within 32 lines, every layout has one stride."""
        old, new = read_layout(source_layout), read_layout(target_layout)
        for line in range(start, stop, 32):
            count = minimum(32, stop - line)
            for block in range(blocks):
                here, there = source + scale_offset(old, line, block), target + scale_offset(new, line, block)
                for i in range(count):
                    there[i * new[2]] = here[i * old[2]]

    return move
