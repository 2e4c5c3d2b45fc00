"""Blocks with two levels of scales: a group's scale and offset are whole multiples of the block's units.

The units must be chosen before any column is rounded. So the block is rounded under a few guesses, each
row keeps its best, and its units are then refitted to the levels and multiples that they led to.
Arrays are those of kernels/feedback/kernel.py: their last axis is the rows.
"""

from typing import NamedTuple

import numpy as np

from blockscale.array_api import Array, cast, contiguous, namespace
from blockscale.backends.device import Algebra, PanelRounder
from blockscale.formats.search import Search

# Of the units that would just hold the widest group: for the scales, and for the offsets.
HEADROOMS = (1.0, 1.07), (1.08, 1.0), (1.16, 1.14)
_LEAST_UNIT = 2.0**-24


class Panel(NamedTuple):
    weights: Array
    carried: Array
    feedback: Array
    costs: Array


class Outcome(NamedTuple):
    units: Array
    errors: Array
    levels: Array
    parameters: Array
    losses: Array

    @classmethod
    def blank(cls, weights: Array, group_size: int) -> "Outcome":
        xp, (width, rows) = namespace(weights), weights.shape
        shapes = (2, rows), (width, rows), (width, rows), (width // group_size, 2, rows), (rows,)
        types = xp.float32, xp.float32, xp.int8, xp.float32, xp.float32
        return cls(*(xp.zeros(s, dtype=t, device=weights.device) for s, t in zip(shapes, types, strict=True)))

    def or_better(self, other: "Outcome") -> "Outcome":
        where, wins = namespace(self.losses).where, other.losses < self.losses
        return Outcome(*(where(wins, new, old) for new, old in zip(other, self, strict=True)))


def round_block(
    panel: Panel, search: Search, group_size: int, rounder: PanelRounder, algebra: Algebra
) -> Outcome:
    needed, best = needed_units(panel.weights + panel.carried, search, group_size), None
    for headrooms in HEADROOMS:
        outcome = Outcome.blank(panel.weights, group_size)
        for unit, least, headroom in zip(outcome.units, needed, headrooms, strict=True):
            unit[:] = _as_stored(least * headroom)
        rounder(*panel, *outcome)
        best = best.or_better(outcome) if best else outcome
    assert best
    return best.or_better(_refitted(best, panel, search.kind == "affine", algebra))


def needed_units(aims: Array, search: Search, group_size: int) -> tuple[Array, Array]:
    """For a candidate in the middle of the search."""
    xp, groups = namespace(aims), aims.reshape(-1, group_size, aims.shape[1])
    place = float(np.abs(search.places).mean())
    low, high = xp.min(groups, axis=1).clip(max=0), xp.max(groups, axis=1)
    extents = high - low if search.kind == "affine" else xp.maximum(-low, high)
    return xp.max(extents, axis=0) / (place * search.most), xp.max(-low, axis=0) / search.most


def _refitted(outcome: Outcome, panel: Panel, has_offsets: bool, algebra: Algebra) -> Outcome:
    """By least squares in the block's true loss, in which the values are linear in the units."""
    xp, (width, rows) = namespace(panel.weights), panel.weights.shape
    multiples = (outcome.parameters / outcome.units).round()
    levels = cast(outcome.levels, "float32").reshape(len(multiples), -1, rows)

    def fed(x: Array) -> Array:
        return algebra.transposed_product(panel.feedback, contiguous(x.reshape(width, rows)))

    def dot(x: Array, y: Array) -> Array:
        return (x * panel.costs[:, None] * y).sum(axis=0)

    misses, a = panel.carried + fed(outcome.errors), fed(levels * multiples[:, :1])
    aa, pull_a = dot(a, a), dot(a, misses)
    if has_offsets:
        b = fed(xp.broadcast_to(multiples[:, 1:], levels.shape))
        ab, bb, pull_b = dot(a, b), dot(b, b), dot(b, misses)
        bb = xp.where(bb > 0, bb, 1.0)
        steps = xp.stack([pull_a * bb - pull_b * ab, pull_b * aa - pull_a * ab]) / (aa * bb - ab * ab)
    else:
        b, steps = 0.0, xp.stack([pull_a / aa, xp.zeros_like(aa)])
    units = _as_stored(outcome.units + steps)
    moved, parameters = units - outcome.units, multiples * units
    misses -= moved[0] * a + moved[1] * b
    errors = panel.weights - (levels * parameters[:, :1] + parameters[:, 1:]).reshape(width, rows)
    return Outcome(units, errors, outcome.levels, parameters, dot(misses, misses))


def _as_stored(units: Array) -> Array:
    return cast(cast(units.clip(min=_LEAST_UNIT), "float16"), "float32")
