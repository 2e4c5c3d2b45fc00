"""Triton kernels that quantize, cast and transpose, move scales and dequantize. Not yet run on a GPU.

A program takes 32 rows, so it holds whole blocks in both directions.
"""

import triton
import triton.language as tl

from blockscale.gpu.elements import (
    decode,
    e8m0_values,
    encode,
    load_floats,
    scale_bytes,
    scale_offset,
    store_floats,
    tile_origin,
)


@triton.jit
def quantize(
    source: tl.tensor,
    columns: tl.tensor,
    factor: float,
    carry: tl.tensor,
    headroom: tl.tensor,
    row_data: tl.tensor,
    row_scales: tl.tensor,
    row_layout: tl.tuple,
    column_data: tl.tensor,
    column_scales: tl.tensor,
    column_layout: tl.tuple,
    element: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Outputs that are None are compiled out."""
    top, left = tile_origin(columns, 32, width)
    row, column = top + tl.arange(0, 32)[:, None], left + tl.arange(0, width)[None, :]
    at, inside = row * columns + column, column < columns
    x = load_floats(source + at, inside)
    if row_scales is not None:
        blocks = tl.reshape(x, (width, 32))  # a block to a row
        by_row = scale_bytes(blocks, 1, factor, carry, headroom)
        tl.store(row_data + at, tl.reshape(encode(blocks, by_row[:, None], element), (32, width)), inside)
        block = left // 32 + tl.arange(0, width // 32)[None, :]
        targets = row_scales + scale_offset(row_layout, row, block)
        tl.store(targets, tl.reshape(by_row, (32, width // 32)), block < columns // 32)
    if column_scales is not None:
        by_column = scale_bytes(x, 0, factor, carry, headroom)[None, :]
        tl.store(column_scales + scale_offset(column_layout, column, top // 32), by_column, inside)
        if column_data is not None:
            tl.store(column_data + at, encode(x, by_column, element), inside)


@triton.jit
def cast_transpose(
    source: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    out: tl.tensor,
    element: tl.constexpr,
    width: tl.constexpr,
) -> None:
    top, left = tile_origin(columns, 32, width)
    row, column = top + tl.arange(0, 32), left + tl.arange(0, width)
    inside = column < columns
    x = load_floats(source + row[:, None] * columns + column[None, :], inside[None, :])
    e8m0 = tl.load(scales + top // 32 * scale_stride + column, inside, other=0).to(tl.int32)
    codes = tl.trans(encode(x, e8m0[None, :], element))
    tl.store(out + column[:, None] * rows + row[None, :], codes, inside[:, None])


@triton.jit
def move_scales(
    source: tl.tensor, old: tl.tuple, target: tl.tensor, new: tl.tuple, lines: tl.tensor, blocks: tl.tensor
) -> None:
    """A program moves 128 lines of 16 blocks."""
    top, left = tile_origin(blocks, 128, 16)
    line, block = top + tl.arange(0, 128)[:, None], left + tl.arange(0, 16)[None, :]
    inside = (line < lines) & (block < blocks)
    scales = tl.load(source + scale_offset(old, line, block), inside)
    tl.store(target + scale_offset(new, line, block), scales, inside)


@triton.jit
def dequantize(
    data: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    scales: tl.tensor,
    layout: tl.tuple,
    out: tl.tensor,
    columnwise: tl.constexpr,
    element: tl.constexpr,
    width: tl.constexpr,
) -> None:
    top, left = tile_origin(columns, 32, width)
    row, column = top + tl.arange(0, 32)[:, None], left + tl.arange(0, width)[None, :]
    at, inside = row * columns + column, (row < rows) & (column < columns)
    offsets = (
        scale_offset(layout, column, row // 32) if columnwise else scale_offset(layout, row, column // 32)
    )
    factors = e8m0_values(tl.load(scales + offsets, inside, other=0).to(tl.int32))
    store_floats(out + at, decode(tl.load(data + at, inside, other=0), element) * factors, inside)
