"""Rounding with error feedback in plain NumPy, which the kernel must agree with."""

import numpy as np

from blockscale.formats.rocm import LAST_SCALE, SCALES

HEADROOM = 1.15


def half(x):
    return x.astype(np.float16).astype(np.float64)


def usable_levels(fmt):
    """Int8 products cannot negate -128, and some forks misread FP6's -32."""
    lowest = -fmt.level_range[1] if fmt.scale_type == "e4m3" else -127
    return np.array([level for level in fmt.codebook if level >= lowest], np.float64)


def block_units(fmt, aims):
    """What a K block's scales and offsets are whole multiples of. `aims` is [rows, block size]."""
    groups = aims.reshape(len(aims), fmt.groups, -1)
    typical = abs(places(fmt)).mean()
    if fmt.has_offsets:
        low, most = np.minimum(groups.min(axis=2), 0), 2**fmt.scale_bits - 1
        needed = (groups.max(axis=2) - low) / typical, -low
    else:
        most = 2 ** (fmt.scale_bits - 1) - 1
        needed = (abs(groups).max(axis=2) / typical,) * 2
    return most, *(half(np.maximum(own.max(axis=1) * HEADROOM / most, 2.0**-24)) for own in needed)


def places(fmt):
    """The steps that a group spans, or the level of its extreme value."""
    levels = usable_levels(fmt)
    low, top = levels[0], levels[-1]
    if fmt.has_offsets:
        return np.array([3.6]) if top == 3 else np.linspace(top * 23 / 24, top + 1.2, 16)
    if (np.diff(levels) == 1).all():
        return np.linspace(min(0.8 * low, low + 12), low - 1.5, 16)
    return np.r_[low * np.linspace(0.83, 1.15, 9), top * np.linspace(0.88, 1.2, 7)]


def candidates(fmt, aims, units):
    """Each scale and offset that is tried for a group."""
    levels, low, high, largest = usable_levels(fmt), aims.min(axis=1), aims.max(axis=1), abs(aims).max(axis=1)

    def stored(value, which, signed=False, move=0):
        if not fmt.scale_bits:
            return half(value)
        most, unit = units[0], units[1 + which]
        return unit * (np.rint(value / unit) + move).clip(-most * signed, most)

    if fmt.scale_type == "e8m0":
        return [(2 ** (np.floor(np.log2(largest)) - 3 + step), 0) for step in (-1, 0, 1)]
    if fmt.scale_type == "e4m3":
        nearest = 1 + abs(SCALES[1 : LAST_SCALE + 1] - largest[:, None] / levels[-1]).argmin(axis=1)
        steps = range(-1, 5) if (np.diff(levels) == 1).all() else range(-5, 9)
        return [(SCALES[(nearest + step).clip(1, LAST_SCALE)].astype(np.float64), 0) for step in steps]
    if not fmt.has_offsets:
        extreme = np.where(high > -low, high, low)
        return [(stored(extreme / place, 0, True), 0) for place in places(fmt)]
    found, low = [], np.minimum(low, 0) if fmt.scale_bits else low
    tries = [(width, 0.06 * (7 * n % 16) - 0.45, 0, 0) for n, width in enumerate(places(fmt))]
    if len(tries) == 1:
        tries = [(3.6, 0, a, b) for a in range(-1, 2) for b in range(-2, 3)]
    for width, shift, a, b in tries:
        scale = stored((high - low) / width, 0, move=a)
        found.append((scale, -stored(scale * (levels[-1] / 2 - shift) - (high + low) / 2, 1, move=b)))
    return found


def best_group(fmt, weights, aims, feedback, costs, units):
    """The values of least loss. A column aims at its weight, plus the earlier errors times `feedback`."""
    levels, tried, losses = usable_levels(fmt), [], []
    for scale, offset in candidates(fmt, aims, units):
        grid, values, loss = levels[:, None] * scale + offset, np.zeros_like(weights), 0
        for j in range(fmt.group_size):
            aim = aims[:, j] + (weights - values)[:, :j] @ feedback[:j, j]
            values[:, j] = grid[abs(grid - aim).argmin(axis=0), range(len(aim))]
            loss += costs[j] * (aim - values[:, j]) ** 2
        tried.append(values)
        losses.append(loss)
    return np.array(tried)[np.argmin(losses, axis=0), range(len(weights))]


def expected_groups(weights, fmt, factor, rounded):
    """What each group should be, given what `rounded` has before it; so one near tie spoils only one group.

    Both arrays, and the result, have their columns in the factor's order.
    """
    weights, feedback = weights.astype(np.float64), factor.feedback.astype(np.float64)
    expected, units = np.empty_like(weights), None
    for first in range(0, weights.shape[1], fmt.group_size):
        aims = weights + (weights - rounded)[:, :first] @ feedback[:first]
        if fmt.scale_bits and first % fmt.block_size == 0:
            units = block_units(fmt, aims[:, first : first + fmt.block_size])
        own = slice(first, first + fmt.group_size)
        expected[:, own] = best_group(
            fmt, weights[:, own], aims[:, own], feedback[own, own], factor.costs[own], units
        )
    return expected
