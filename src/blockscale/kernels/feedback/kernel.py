"""Rounds one panel of columns, with a row in each lane."""

from collections.abc import Callable

from blockscale.formats import BlockFormat
from blockscale.formats.iq3 import Iq3Format
from blockscale.formats.search import search_for
from blockscale.kernels.codecs.fitting import extent
from blockscale.kernels.feedback.grids import grid_for
from blockscale.kernels.feedback.runs import run_rounder
from blockscale.simd.vector import (
    F32,
    I8,
    INFINITY,
    Ptr,
    Vec,
    compiled,
    load,
    multiply_add,
    native_lanes,
    pointer,
    reciprocal,
    splat,
    stack,
    store,
    traced,
    where,
)

MAX_PANEL = 256


def panel_rounder(fmt: BlockFormat) -> Callable[..., None]:
    grid, lanes, size = grid_for(search_for(fmt)), native_lanes(), fmt.group_size
    candidates, table_size = grid.search.candidates, grid.search.table.size
    level_of, fill, candidate = traced(grid.level), traced(grid.fill), traced(grid.candidate)

    run_size, has_runs = fmt.run_size, isinstance(fmt, Iq3Format)
    round_run = run_rounder(fmt) if isinstance(fmt, Iq3Format) else traced(lambda *_: None)

    @compiled
    def try_scale(
        aims: Ptr, w: Ptr, feedback: Ptr, width: int, costs: Ptr, choice: tuple, levels: Ptr, errors: Ptr
    ) -> Vec:
        """The group's loss under one scale and offset."""
        scale, offset = choice
        inverse, loss = reciprocal(scale), splat(0.0)
        x = stack(size)
        for i in range(size):
            x[i] = aims[i]
        for i in range(size):
            if i % run_size == 0:
                round_run(x + i, w + i, feedback + (i * width + i), width, costs + i, inverse, levels + i)
            levels[i] = level = levels[i] if has_runs else level_of((x[i] - offset) * inverse)
            value = level * scale + offset
            errors[i] = error = w[i] - value
            loss = multiply_add((x[i] - value) * costs[i], x[i] - value, loss)
            for j in range(i + 1, size):
                x[j] = multiply_add(error, feedback[i * width + j], x[j])
        return loss

    def round_panel(
        rows: int, width: int, weights: Ptr, carried: Ptr, feedback: Ptr, costs: Ptr, block_units: Ptr,
        errors: Ptr, levels: Ptr, parameters: Ptr, losses: Ptr,
    ) -> None:  # fmt: skip
        """Arrays are [column][row]; `feedback` is the panel's square of M; `carried`, earlier feedback.

        `block_units` is [of scales, of offsets][row], where the format has those.
        `parameters` gets [group][scale, offset][row], and `losses` gains each row's loss.
        """
        w, aims, own_levels, own_errors = stack(MAX_PANEL), stack(MAX_PANEL), stack(size), stack(size)
        table = stack(table_size, F32, 0)
        fill(table)
        for row in range(0, rows, lanes):
            for i in range(width):
                w[i] = load(pointer(weights, F32) + (i * rows + row))
                aims[i] = w[i] + load(pointer(carried, F32) + (i * rows + row))
            units = load(pointer(block_units, F32) + row), load(pointer(block_units, F32) + (rows + row))
            total = load(pointer(losses, F32) + row)
            for first in range(0, width, size):
                group, square = aims + first, pointer(feedback, F32) + (first * width + first)
                low, high = extent(group, size)
                best, least = candidate(0, table, low, high, units), splat(INFINITY)
                for number in range(candidates + 1):  # the last turn repeats the winner
                    choice = candidate(number, table, low, high, units) if number < candidates else best
                    loss = try_scale(
                        group,
                        w + first,
                        square,
                        width,
                        pointer(costs, F32) + first,
                        choice,
                        own_levels,
                        own_errors,
                    )
                    better = loss < least
                    best = where(better, choice[0], best[0]), where(better, choice[1], best[1])
                    least = where(better, loss, least)
                total += least
                for i, parameter in enumerate(best):
                    store(pointer(parameters, F32) + ((first // size * 2 + i) * rows + row), parameter)
                for i in range(size):
                    store(pointer(errors, F32) + ((first + i) * rows + row), own_errors[i])
                    store(pointer(levels, I8) + ((first + i) * rows + row), own_levels[i])
                    for j in range(size, width - first):
                        group[j] = multiply_add(own_errors[i], square[i * width + j], group[j])
            store(pointer(losses, F32) + row, total)

    return round_panel
