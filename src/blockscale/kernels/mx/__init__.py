"""Microscaling kernels. `launch` runs them on arrays; the other modules build them."""

BLOCK = 32  # rows that share a column-wise scale
STRIP = 512  # columns that are worked on together; a multiple of 128
# Rows and columns that are transposed together, a byte each on the stack: multiples of 64 and of 128.
TILE = 256, 1024
SMALL_TILE = 128, 512  # a quarter slower, for callers whose stack may be small
