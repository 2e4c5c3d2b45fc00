"""MXFP8 × MXFP8 in TN form, for GPUs without block-scaled tensor cores. Not yet run on a GPU."""

import triton
import triton.language as tl

from blockscale.gpu.elements import decode, e8m0_values, store_floats, tile_origin


@triton.jit
def load_block(
    data: tl.tensor,
    scales: tl.tensor,
    line: tl.tensor,
    block: tl.tensor,
    length: tl.tensor,
    element: tl.constexpr,
) -> tl.tuple:
    """One block of each line as fp16, which holds every FP8 value, and the blocks' scales."""
    codes = tl.load(data + line[:, None] * length + (block * 32 + tl.arange(0, 32))[None, :])
    e8m0 = tl.load(scales + line * ((length + 127) // 128 * 4) + block).to(tl.int32)
    return decode(codes, element).to(tl.float16), e8m0


@triton.jit
def matmul(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    length: tl.tensor,
    a_element: tl.constexpr,
    b_element: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """`out = a @ b.T + bias`, with compact scales. A program makes one square tile."""
    top, left = tile_origin(columns, tile, tile)
    row, column = top + tl.arange(0, tile), left + tl.arange(0, tile)
    a_line, b_line = tl.minimum(row, rows - 1), tl.minimum(column, columns - 1)  # edges repeat a line
    total = tl.zeros((tile, tile), tl.float32)
    for block in range(length // 32):
        x, x_scales = load_block(a, a_scales, a_line, block, length, a_element)
        y, y_scales = load_block(b, b_scales, b_line, block, length, b_element)
        total += tl.dot(x, tl.trans(y)) * (e8m0_values(x_scales)[:, None] * e8m0_values(y_scales)[None, :])
    if bias is not None:
        total += tl.load(bias + b_line)[None, :]
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    store_floats(out + row[:, None] * columns + column[None, :], total, inside)
