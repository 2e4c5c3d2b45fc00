"""Grids whose entries are four magnitudes, and tables that narrow the search for a near entry.

A table has a row of entries for each cell of a coarser or finer mesh over those four dimensions.
"""

import functools

import numpy as np

SHORTLIST_MESH, SHORTLIST = 16, 4


@functools.cache
def grid_of(ggml_id: int) -> np.ndarray:
    """[entries, 4] of uint8: the number, 0..7, of each magnitude."""
    import gguf  # slow to import

    kind = getattr(gguf.quants, gguf.GGMLQuantizationType(ggml_id).name)
    kind.init_grid()
    return np.searchsorted(kind.grid_map, kind.grid.reshape(-1, 4)).astype(np.uint8)


@functools.cache
def entry_numbers(ggml_id: int) -> np.ndarray:
    """For the cell of each entry, on a mesh of 8."""
    grid, numbers = grid_of(ggml_id), np.zeros(8**4, np.int32)
    numbers[grid @ 8 ** np.arange(4)] = range(len(grid))
    return numbers


@functools.cache
def neighbours(ggml_id: int, shells: int) -> tuple[np.ndarray, np.ndarray]:
    """The entries that llama.cpp tries, in its order, on a mesh of 8; and how many, before a row repeats.

    That is the cell's own entry, or else those at the first few distances, less any that cannot win.
    """
    grid, lists = grid_of(ggml_id).astype(np.int32), []
    for cell in np.indices((8,) * 4, np.int32).reshape(4, -1)[::-1].T:  # the first coordinate changes fastest
        distances = ((grid - cell) ** 2).sum(axis=1)
        order = np.argsort(distances, kind="stable")
        order = order[distances[order] <= (distances.min() and np.unique(distances)[shells - 1])]
        own, other = (grid[order] - cell)[:, None], grid[order] - cell
        # With half a step to spare, since a value lies anywhere in its cell.
        is_no_further = (own == other) | (own * other > own * own) | (abs(other) > abs(own) + 1)
        lists.append(order[is_no_further.all(axis=2).sum(axis=0) == 1])
    counts = np.array([len(own) for own in lists], np.int32)
    return grid_of(ggml_id)[np.stack([np.resize(own, counts.max()) for own in lists])], counts


@functools.cache
def shortlists(ggml_id: int, magnitudes: tuple[int, ...]) -> np.ndarray:
    """[cells, SHORTLIST, 4] of uint8: the entries nearest to a cell, whose side is the least magnitude."""
    entries = np.array(magnitudes, np.uint8)[grid_of(ggml_id)]
    centres, count = (2 * np.arange(SHORTLIST_MESH, dtype=np.int32) + 1) * magnitudes[0], len(entries)
    first, second, third, last = (
        count * (2 * own.astype(np.int32) - centres[:, None]) ** 2 for own in entries.T
    )
    inner = (third[:, None, None] + second[:, None] + first).reshape(-1, count) + np.arange(
        count, dtype=np.int32
    )
    nearest = [np.sort(np.partition(inner + own, SHORTLIST)[:, :SHORTLIST]) for own in last]
    return entries[np.concatenate(nearest) % count]
