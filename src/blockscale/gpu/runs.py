"""The rounding kernel's step for formats in which four neighbours share an entry of a grid."""

import triton
import triton.language as tl

from blockscale.formats import quads

_MESH, _SHORTLIST = tl.constexpr(quads.SHORTLIST_MESH), tl.constexpr(quads.SHORTLIST)
_MESH_BITS = tl.constexpr(quads.SHORTLIST_MESH.bit_length() - 1)


@triton.jit
def run_levels(
    targets: tl.tensor,
    inputs: tl.tuple,
    costs: tl.tensor,
    inverse: tl.tensor,
    shortlists: tl.tensor,
    least_magnitude: tl.constexpr,
    has_parity: tl.constexpr,
) -> tl.tensor:
    """As kernels/feedback/runs.py, from aims [8, row, candidate]. Pointers are to the run's first column."""
    weights, rows, feedback, width = inputs
    turn, place = tl.arange(0, 8)[:, None, None], tl.arange(0, 4)[None, :, None, None]
    for i in tl.static_range(7):
        error = tl.load(weights + i * rows)[:, None] - tl.sum(tl.where(turn == i, targets, 0.0), 0)
        targets = tl.where(
            turn > i, targets + error[None, :, :] * tl.load(feedback + i * width + turn), targets
        )
    targets *= inverse[None, :, :]
    negative, own_costs = (targets < 0).to(tl.int32), tl.load(costs + turn)
    if has_parity:
        prices = tl.abs(targets) * own_costs
        cheapest = tl.min(tl.where(prices > tl.min(prices, 0)[None, :, :], 8, turn), 0)
        negative ^= (turn == cheapest[None, :, :]).to(tl.int32) & tl.sum(negative, 0)[None, :, :]

    shape: tl.constexpr = (2, 4, targets.shape[1], targets.shape[2])
    magnitudes = tl.reshape(tl.where(negative != 0, -targets, targets), shape)
    cells = tl.where(magnitudes > 0, tl.minimum(magnitudes * (1 / least_magnitude), _MESH - 1), 0.0)
    listed = shortlists + tl.sum(cells.to(tl.int32) << place * _MESH_BITS, 1) * _SHORTLIST
    best, least = tl.load(listed), tl.full(listed.shape, float("inf"), tl.float32)
    for n in tl.static_range(_SHORTLIST):
        word = tl.load(listed + n)
        misses = (word[:, None, :, :] >> place * 8 & 255).to(tl.float32) - magnitudes
        error = tl.sum(misses * tl.reshape(own_costs, (2, 4, 1, 1)) * misses, 1)
        best, least = tl.where(error < least, word, best), tl.where(error < least, error, least)
    levels = tl.reshape((best[:, None, :, :] >> place * 8 & 255).to(tl.float32), targets.shape)
    return tl.where(negative != 0, -levels, levels)
