"""The Triton kernel that multiplies MXFP8 operands once they are decoded to bf16."""

import triton
import triton.language as tl

from blockscale.gpu.elements import load_floats, store_floats, tile_origin, widened

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def matmul(
    a: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    length: tl.tensor,
    native: tl.constexpr,
    depth: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    group: tl.constexpr,
) -> None:
    """`out = a @ b.T + bias`, summed in float32 and rounded once. `depth` divides `length`."""
    top, left = tile_origin(rows, columns, height, width, group)
    row, column = top + tl.arange(0, height)[:, None], left + tl.arange(0, width)[None, :]
    a += tl.minimum(row, rows - 1) * length + tl.arange(0, depth)[None, :]  # edges repeat a line
    b += tl.minimum(column, columns - 1) * length + tl.arange(0, depth)[:, None]
    total = tl.zeros((height, width), tl.float32)
    for start in range(0, length, depth):
        x, y = tl.load(a + start), tl.load(b + start)
        if _INTERPRETED:  # it would multiply bf16's bits as integers
            x, y = widened(x), widened(y)
        total = tl.dot(x, y, total)
    if bias is not None:
        total += load_floats(bias + column, column < columns)
    store_floats(out + row * columns + column, total, (row < rows) & (column < columns), native)
