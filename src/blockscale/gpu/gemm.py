"""The Triton kernels that multiply MXFP8 operands: decoded to bf16, or as they are on block-scaled cores."""

import triton
import triton.language as tl

from blockscale.gpu.elements import (
    INTERPRETED,
    decode,
    e8m0_values,
    load_floats,
    store_floats,
    tile_origin,
    widened,
)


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
        if INTERPRETED:
            x, y = widened(x), widened(y)
        total = tl.dot(x, y, total)
    if bias is not None:
        total += load_floats(bias + column, column < columns)
    store_floats(out + row * columns + column, total, (row < rows) & (column < columns), native)


@triton.jit
def scaled_matmul(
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
    height: tl.constexpr,
    width: tl.constexpr,
    group: tl.constexpr,
) -> None:
    """The same product, of codes and their compact scales. Their padding must not be NaN."""
    depth: tl.constexpr = 128  # the four blocks to which a line's scales are padded
    top, left = tile_origin(rows, columns, height, width, group)
    row, column = top + tl.arange(0, height), left + tl.arange(0, width)
    a_line, b_line = tl.minimum(row, rows - 1), tl.minimum(column, columns - 1)  # edges repeat a line
    steps, place, block = tl.cdiv(length, depth), tl.arange(0, depth), tl.arange(0, 4)[None, :]
    a += a_line[:, None] * length + place[None, :]
    b += b_line[None, :] * length + place[:, None]
    a_scales += a_line[:, None] * steps * 4 + block
    b_scales += b_line[:, None] * steps * 4 + block
    total = tl.zeros((height, width), tl.float32)
    for step in range(steps):
        inside = place < length - step * depth
        x = tl.load(a + step * depth, inside[None, :], other=0)
        y = tl.load(b + step * depth, inside[:, None], other=0)
        x_scales, y_scales = tl.load(a_scales + step * 4), tl.load(b_scales + step * 4)
        if INTERPRETED:  # it has no dot_scaled
            total += tl.dot(_values(x, x_scales, a_element), _values(y.T, y_scales, b_element).T)
        else:
            x_name: tl.constexpr = "e5m2" if a_element[3] else "e4m3"
            y_name: tl.constexpr = "e5m2" if b_element[3] else "e4m3"
            total = tl.dot_scaled(x, x_scales, x_name, y, y_scales, y_name, total)
    row, column = row[:, None], column[None, :]
    if bias is not None:
        total += load_floats(bias + column, column < columns)
    store_floats(out + row * columns + column, total, (row < rows) & (column < columns), a_element[4])


@triton.jit
def _values(codes: tl.tensor, scales: tl.tensor, element: tl.constexpr) -> tl.tensor:
    blocks = tl.reshape(decode(codes, element), (codes.shape[0], 4, 32))
    return tl.reshape(blocks * e8m0_values(scales)[:, :, None], codes.shape)
