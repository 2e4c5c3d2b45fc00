"""How to tell that a slice's usual passes went wrong, and the slower ones that do not."""

from dataclasses import replace

from blockscale.kernels.reduce.formulas import Found, Operation, Rescue, Sweep
from blockscale.kernels.reduce.geometry import TERMS
from blockscale.simd.vector import F64, I64, Vec, bitcast, is_finite, log, maximum, minimum, sqrt, where

_MOST_TERMS = 2.0**64
_LEAST_NORMAL = 2.0**-1022


def for_total(sweep: Sweep) -> Rescue:
    """A partial sum that overflows leaves the total infinite or NaN."""
    shrunk = Sweep(
        sweep.statistic,
        lambda x, _: x * (1 / _MOST_TERMS),
        lambda total, found: sweep.finish(total, found) * _MOST_TERMS,
    )
    return Rescue(lambda found: ~is_finite(getattr(found, sweep.statistic)), (shrunk,))


def for_logarithm(sweep: Sweep, bits: int, adds_largest: bool) -> Rescue:
    """The largest value's term is 1, and the terms that are added to it lose 2^-24 each.

    Where that could leave the logarithm fewer than `bits` good bits, the others are summed alone.
    """

    def is_needed(found: Found) -> Vec:
        is_small = found.logarithm < minimum(found.count, TERMS) * 2.0 ** (bits + 2 - 24)
        return is_small & (abs(found.largest) < 1) if adds_largest else is_small

    def log_of_one_more(rest: Vec, _: Found) -> Vec:
        total = 1 + rest
        return where(total == 1, rest, log(total) * (rest / (total - 1)))  # the quotient undoes the rounding

    def term(x: Vec, found: Found) -> Vec:
        return where(x == found.largest, 0.0, sweep.term(x, found))

    return Rescue(is_needed, (Sweep(sweep.statistic, term, log_of_one_more),), in_float64=False)


def _scale_for(magnitude: Vec) -> Vec:
    """The power of two that brings it nearest to 2^100, far from both ends even when squared."""
    biased_exponent = bitcast(abs(magnitude), I64) >> 52
    return bitcast(minimum(2 * 1023 + 100 - biased_exponent, 2046) << 52, F64)


def _deviation(x: Vec, found: Found) -> Vec:
    return x * found.scale - found.mean - found.mean_error


def _square(v: Vec) -> Vec:
    return v * v


def _inverse_rms(total: Vec, found: Found) -> Vec:
    epsilon = found.parameter * found.scale * found.scale
    epsilon = where(found.parameter > 0, maximum(epsilon, _LEAST_NORMAL), epsilon)  # or a constant gives 0/0
    return 1.0 / sqrt(total / found.count + epsilon)


def _squares_left_range(found: Found) -> Vec:
    return ~((found.factor > 0) & (found.factor < 2.0**450))


_SCALE = Sweep("scale", lambda x, _: abs(x), lambda largest, _: _scale_for(largest), takes_maximum=True)
_SCALE_WITH_EPSILON = replace(
    _SCALE, finish=lambda largest, found: _scale_for(maximum(sqrt(found.parameter), largest))
)
# The mean in two parts. For a constant slice the second is exact, so every deviation is 0.
_CENTRE = (
    Sweep("mean", lambda x, found: x * found.scale, lambda total, found: total / found.count),
    Sweep(
        "mean_error", lambda x, found: x * found.scale - found.mean, lambda total, found: total / found.count
    ),
)
_AS_GIVEN = {"scale": 1.0, "mean_error": 0.0}


def whole_range_var(operation: Operation) -> Operation:
    def is_needed(found: Found) -> Vec:
        """The mean's rounding error is squared into the variance."""
        return ~(is_finite(found.variance) & (sqrt(found.variance) >= abs(found.mean) * 2.0**-18))

    usual = operation.sweeps[-1]
    variance = Sweep(
        usual.statistic,
        lambda x, found: _square(_deviation(x, found)),
        lambda total, found: usual.finish(total, found) / found.scale / found.scale,
    )
    return replace(operation, rescue=Rescue(is_needed, (_SCALE, *_CENTRE, variance)), defaults=_AS_GIVEN)


def whole_range_layer_norm(operation: Operation) -> Operation:
    def is_needed(found: Found) -> Vec:
        magnifies_rounding = abs(found.mean) * found.factor > 2.0**8
        may_be_constant = (_square(found.factor) * found.parameter > 1 - 2.0**-48) & (found.mean != 0)
        return _squares_left_range(found) | magnifies_rounding | may_be_constant

    factor = Sweep("factor", lambda x, found: _square(_deviation(x, found)), _inverse_rms)
    return replace(
        operation,
        map=lambda x, found: _deviation(x, found) * found.factor,
        rescue=Rescue(is_needed, (_SCALE_WITH_EPSILON, *_CENTRE, factor)),
        defaults=_AS_GIVEN,
    )


def whole_range_rms_norm(operation: Operation) -> Operation:
    factor = Sweep("factor", lambda x, found: _square(x * found.scale), _inverse_rms)
    return replace(
        operation,
        map=lambda x, found: x * found.scale * found.factor,
        rescue=Rescue(_squares_left_range, (_SCALE_WITH_EPSILON, factor)),
        defaults={"scale": 1.0},
    )


def whole_range_cumsum(operation: Operation) -> Operation:
    """A segment's own sum may overflow where the running sum does not. A rescued slice has no segments."""
    return replace(operation, rescue=Rescue(lambda found: ~is_finite(found.sum)))
