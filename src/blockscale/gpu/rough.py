"""The Triton kernel that multiplies a few tokens by Q4_0 or Q8_0 blocks, which it decodes in registers.

It is rough: both operands are rounded to bf16.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockscale.formats.uniform import UniformFormat
from blockscale.gpu.elements import INTERPRETED, narrowed, widened

_TILE = tl.constexpr(64)


def rough_product(x: Tensor, data: Tensor, fmt: UniformFormat, chosen: Tensor | None) -> Tensor:
    """`x @ weights[chosen].mT`, of [matrices, tokens, columns] and contiguous [experts, rows, row bytes]."""
    (count, tokens, columns), rows = x.shape, data.shape[1]
    out = x.new_empty(count, tokens, rows)
    grid = triton.cdiv(rows, _TILE.value), triton.cdiv(tokens, _TILE.value), count
    operands = x.bfloat16().contiguous(), data, data.view(torch.float16), chosen
    multiply_blocks[grid](*operands, out, tokens, rows, columns, fmt.bits, num_warps=4, num_stages=2)
    return out


@triton.jit(do_not_specialize=["tokens", "rows"])
def multiply_blocks(
    x: tl.tensor,
    data: tl.tensor,
    halves: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    bits: tl.constexpr,
) -> None:
    """A block is an fp16 scale and 32 codes. `halves` is `data` again, as fp16."""
    block_bytes: tl.constexpr = 2 + 4 * bits
    tile, number = tl.arange(0, _TILE), tl.program_id(2).to(tl.int64)
    row, token = tl.program_id(0) * _TILE + tile, tl.program_id(1) * _TILE + tile
    matrix = number if chosen is None else tl.load(chosen + number)
    blocks = (matrix * rows + tl.minimum(row, rows - 1)[:, None]) * (columns // 32)  # edges repeat a line
    x += (number * tokens + tl.minimum(token, tokens - 1)[None, :]) * columns
    place, total = tl.arange(0, 32), tl.zeros((_TILE, _TILE), tl.float32)
    for block in range(columns // 32):
        codes = tl.load(data + (blocks + block) * block_bytes + 2 + place[None, :] % (4 * bits))
        if bits == 8:
            levels = codes.to(tl.int8, bitcast=True).to(tl.float32)
        else:
            levels = (codes.to(tl.int32) >> place[None, :] // 16 * 4 & 15).to(tl.float32) - 8
        scales = tl.load(halves + (blocks + block) * (block_bytes // 2)).to(tl.float32)
        weights = narrowed(levels * scales, tl.bfloat16, not INTERPRETED)
        inputs = tl.load(x + block * 32 + place[:, None])
        if INTERPRETED:
            weights, inputs = widened(weights), widened(inputs)
        total = tl.dot(weights, inputs, total)
    inside = (row < rows)[:, None] & (token < tokens)[None, :]
    tl.store(out + (number * tokens + token[None, :]) * rows + row[:, None], total, inside)
