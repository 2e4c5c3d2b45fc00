"""Microscaling kernels. `launch` runs them on arrays; the other modules build them."""

BLOCK = 32  # rows that share a column-wise scale
STRIP = 512  # columns that are worked on together; a multiple of 128
TILE_ROWS = 128  # rows that are transposed together; a multiple of 64
