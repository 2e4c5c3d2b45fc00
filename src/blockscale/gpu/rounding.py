"""The Triton kernel that rounds a panel of columns with error feedback, in one launch.

A program has 16 rows, and keeps their aims for the whole panel. A group is rounded under 16 candidate
scales at once, as [column, row, candidate]: a thread for each row and candidate, whose columns are its
registers. Tensors cannot be indexed, so a column or a winner is picked by a sum that masks the others.
"""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from blockscale.formats import BlockFormat, rocm, search
from blockscale.formats.iq3 import Iq3Format
from blockscale.gpu.elements import as_bits, as_float
from blockscale.gpu.runs import run_levels

_ROWS, _CANDIDATES = tl.constexpr(16), tl.constexpr(search.MOST_CANDIDATES)
_LAST_SCALE, _INFINITY = tl.constexpr(rocm.LAST_SCALE), tl.constexpr(float("inf"))
_ROUNDER = tl.constexpr(1.5 * 2**23)  # a sum with it has no bits for a fraction


def panel_rounder(fmt: BlockFormat) -> Callable[..., None]:
    """For contiguous arrays, with rows in multiples of 16. It launches on the current device."""
    constants = *search.search_for(fmt), fmt.group_size, search.panel_width(fmt)

    runs = (fmt.magnitudes[0], fmt.has_parity) if isinstance(fmt, Iq3Format) else (0, False)

    @functools.cache
    def shortlists(device: torch.device) -> Tensor | None:
        return torch.from_numpy(fmt.shortlists.view("<i4")).to(device) if isinstance(fmt, Iq3Format) else None

    def launch(*arrays: Tensor) -> None:
        (width, rows), table = arrays[0].shape, shortlists(arrays[0].device)
        round_panel[(rows // _ROWS.value,)](
            *arrays, table, rows, width, *constants, *runs, num_warps=8, num_stages=1
        )

    return launch


@triton.jit
def _whole(v: tl.tensor, least: tl.constexpr, most: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(v, least), most) + _ROUNDER - _ROUNDER


@triton.jit
def _storable(
    v: tl.tensor, unit: tl.tensor, least: tl.constexpr, most: tl.constexpr, move: tl.tensor
) -> tl.tensor:
    if most:
        stored = unit * _whole(tl.div_rn(v, unit) + _ROUNDER - _ROUNDER + move, least, most)
    else:
        stored = v.to(tl.float16).to(tl.float32)
    return stored


@triton.jit
def _by_candidate(entries: tl.constexpr) -> tl.tensor:
    """[row, candidate], with the first entry again past the last; or 0 if there is none."""
    number, values = tl.arange(0, _CANDIDATES)[None, :], tl.zeros((_ROWS, _CANDIDATES), tl.float32)
    for n in tl.static_range(len(entries)):
        values = tl.where((number == n) | (n == 0), entries[n], values)
    return values


@triton.jit
def _e4m3_near(ideal: tl.tensor, step: tl.tensor) -> tl.tensor:
    """The value of the scale byte `step` above the nearest. Ties go to the lower."""
    bounded = tl.minimum(ideal, 256.0)
    subnormal = tl.ceil(bounded * 1024.0 - 0.5).to(tl.int32)
    nearest = tl.where(bounded < 1 / 128, subnormal, ((as_bits(bounded) + 0x7FFFF) >> 20) - 119 * 8)
    byte = tl.minimum(tl.maximum(tl.minimum(tl.maximum(nearest, 1), _LAST_SCALE) + step, 1), _LAST_SCALE)
    return tl.where(byte < 8, byte.to(tl.float32) * (1 / 1024), as_float((byte << 20) + (119 << 23)))


@triton.jit
def _candidates(
    low: tl.tensor,
    high: tl.tensor,
    unit: tl.tensor,
    offset_unit: tl.tensor,
    table: tl.tuple,
    kind: tl.constexpr,
    below: tl.constexpr,
    top: tl.constexpr,
    most: tl.constexpr,
) -> tl.tuple:
    """Scales and offsets, [row, candidate]."""
    place, shift, scale_move, offset_move = table
    number, offsets = tl.arange(0, _CANDIDATES)[None, :], tl.zeros((_ROWS, _CANDIDATES), tl.float32)
    if kind == "affine":
        if most:
            low = tl.minimum(low, 0.0)
        scales = _storable(tl.div_rn(high - low, place), unit, 0, most, scale_move)
        offsets = (high + low) * 0.5 + scales * (shift - top / 2)
        offsets = (
            _storable(offsets * -1.0, offset_unit, 0, most, offset_move) * -1.0
        )  # Triton's -0.0 is 0 - 0
    elif kind == "symmetric":
        scales = _storable(tl.div_rn(tl.where(high > -low, high, low), place), unit, -most, most, 0.0)
    elif kind == "odd":
        halves = tl.div_rn(tl.div_rn(tl.maximum(-low, high), place), unit) * 0.5 - 0.5
        scales = unit * (_whole(halves + _ROUNDER - _ROUNDER + scale_move, 0, most // 2) * 2 + 1)
    elif kind == "e8m0":
        exponents = (as_bits(tl.maximum(-low, high)) >> 23) - (3 + below) + number
        scales = as_float(tl.minimum(tl.maximum(exponents, 1), 250) << 23)
    else:
        scales = _e4m3_near(tl.div_rn(tl.maximum(-low, high), top * 1.0), number - below)
    return scales, offsets


@triton.jit(do_not_specialize=["rows", "width"])
def round_panel(
    weights: tl.tensor,
    carried: tl.tensor,
    feedback: tl.tensor,
    costs: tl.tensor,
    units: tl.tensor,
    errors: tl.tensor,
    levels: tl.tensor,
    parameters: tl.tensor,
    losses: tl.tensor,
    shortlists: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    kind: tl.constexpr,
    candidates: tl.constexpr,
    below: tl.constexpr,
    lowest: tl.constexpr,
    top: tl.constexpr,
    codebook: tl.constexpr,
    is_mirrored: tl.constexpr,
    most: tl.constexpr,
    places: tl.constexpr,
    shifts: tl.constexpr,
    scale_moves: tl.constexpr,
    offset_moves: tl.constexpr,
    size: tl.constexpr,
    panel: tl.constexpr,
    least_magnitude: tl.constexpr,
    has_parity: tl.constexpr,
) -> None:
    """The arrays are those of kernels/feedback/kernel.py. The constants start with a Search."""
    row, column = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS), tl.arange(0, panel)[:, None]
    place, number = tl.arange(0, size), tl.arange(0, _CANDIDATES)[None, :]
    at = column * rows + row[None, :]
    aims = tl.load(weights + at, column < width, other=0.0) + tl.load(carried + at, column < width, other=0.0)
    total = tl.load(losses + row)
    table = (
        _by_candidate(places),
        _by_candidate(shifts),
        _by_candidate(scale_moves),
        _by_candidate(offset_moves),
    )

    for first in range(0, width, size):
        is_own = tl.arange(0, panel // size)[:, None, None] == first // size
        own = tl.sum(tl.where(is_own, tl.reshape(aims, (panel // size, size, _ROWS)), 0.0), 0)
        low, high = tl.min(own, 0)[:, None], tl.max(own, 0)[:, None]
        unit, offset_unit = (
            tl.load(units + row)[:, None],
            tl.load(units + rows + row)[:, None],
        )  # each time, to spare registers
        scales, offsets = _candidates(low, high, unit, offset_unit, table, kind, below, top, most)
        inverse, loss = tl.where(scales == 0, 0.0, tl.div_rn(1.0, scales)), tl.zeros_like(scales)
        x = tl.broadcast_to(own[:, :, None], (size, _ROWS, _CANDIDATES))  # aims, which become levels in turn
        turn, eight = place[:, None, None], tl.arange(0, 8)[:, None, None]
        run = tl.zeros((8, _ROWS, _CANDIDATES), tl.float32)
        for i in range(size):
            aim = tl.sum(tl.where(turn == i, x, 0.0), 0)
            t = (aim - offsets) * inverse
            if kind == "odd":
                if i % 8 == 0:
                    is_run = tl.arange(0, size // 8)[:, None, None, None] == i // 8
                    run = tl.sum(tl.where(is_run, tl.reshape(x, (size // 8, 8, _ROWS, _CANDIDATES)), 0.0), 0)
                    start = first + i
                    inputs = weights + start * rows + row, rows, feedback + start * width + start, width
                    run = run_levels(
                        run, inputs, costs + start, inverse, shortlists, least_magnitude, has_parity
                    )
                level = tl.sum(tl.where(eight == i % 8, run, 0.0), 0)
            elif len(codebook) == 0:
                level = _whole(t, lowest, top)
            else:
                level, reach = tl.full(t.shape, codebook[0], tl.float32), tl.abs(t) if is_mirrored else t
                for n in tl.static_range(1, len(codebook)):
                    level = tl.where(reach > (codebook[n - 1] + codebook[n]) / 2, codebook[n] * 1.0, level)
                if is_mirrored:
                    level = tl.where(as_bits(t) < 0, -level, level)
            value = level * scales + offsets
            loss += (aim - value) * tl.load(costs + first + i) * (aim - value)
            error = tl.load(weights + (first + i) * rows + row)[:, None] - value
            moved = x + error[None, :, :] * tl.load(feedback + (first + i) * width + first + turn)
            x = tl.where(turn > i, moved, tl.where(turn == i, level[None, :, :], x))

        loss = tl.where((loss < _INFINITY) & (number < candidates), loss, _INFINITY)
        least = tl.min(loss, 1)
        wins = number == tl.min(tl.where(loss == least[:, None], number, _CANDIDATES), 1)[:, None]
        # As integers, since a sum of floats would lose the sign of a zero.
        scale = as_float(tl.sum(tl.where(wins, as_bits(scales), 0), 1))
        offset = as_float(tl.sum(tl.where(wins, as_bits(offsets), 0), 1))
        chosen = tl.sum(tl.where(wins[None, :, :], x, 0.0), 2)
        total += least

        own_at, noted = (
            (first + place[:, None]) * rows + row[None, :],
            parameters + first // size * 2 * rows + row,
        )
        missed = tl.load(weights + own_at) - (chosen * scale[None, :] + offset[None, :])
        tl.store(errors + own_at, missed)
        tl.store(levels + own_at, chosen.to(tl.int8))
        tl.store(noted, scale)
        tl.store(noted + rows, offset)
        spread = tl.load(feedback + (first + place[None, :]) * width + column, column < width, other=0.0)
        aims += tl.dot(spread, missed, input_precision="ieee")
    tl.store(losses + row, total)
