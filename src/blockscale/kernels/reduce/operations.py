"""Each operation as formulas on vectors. They are traced; `a` and `b` are what the two passes found."""

from collections.abc import Callable
from dataclasses import dataclass

from blockscale.simd.vector import Vec, exp_of_negative, log, maximum, rough_exp_of_negative, sqrt, where


@dataclass(frozen=True)
class Sweep:
    term: Callable[[Vec, Vec], Vec]  # (x, a)
    # (total, count, parameter), in float64. The parameter is a variance's correction or a norm's epsilon.
    finish: Callable[[Vec, Vec, Vec], Vec] = lambda total, count, parameter: total
    takes_maximum: bool = False  # of the terms, rather than their sum


@dataclass(frozen=True)
class Operation:
    first: Sweep
    second: Sweep | None = None
    result: Callable[[Vec, Vec], Vec] = lambda a, b: a
    map: Callable[[Vec, Vec, Vec], Vec] | None = None  # (x, a, b); if given, there is no result
    in_float64: bool = False  # squares overflow, and differences from a mean cancel
    is_affine: bool = False  # takes a weight and a bias
    is_scan: bool = False  # maps to the running value of its one pass
    scales_terms: bool = False  # the map is the second pass's term times b


def _inverse_rms(total: Vec, count: Vec, epsilon: Vec) -> Vec:
    return 1.0 / sqrt(total / count + epsilon)


def _squared_deviation(x: Vec, mean: Vec) -> Vec:
    return (x - mean) * (x - mean)


_SUM = Sweep(lambda x, _: x)
_MEAN = Sweep(lambda x, _: x, lambda total, count, _: total / count)
_MAX = Sweep(lambda x, _: x, takes_maximum=True)  # it may skip a NaN, which the next pass meets


def _softmaxes(exp: Callable[[Vec], Vec]) -> dict[str, Operation]:
    def term(x: Vec, largest: Vec) -> Vec:
        return exp(x - largest)

    return {
        "softmax": Operation(
            _MAX,
            Sweep(term, lambda total, *_: 1.0 / total),
            map=lambda x, a, b: term(x, a) * b,
            scales_terms=True,
        ),
        "log_softmax": Operation(
            _MAX, Sweep(term, lambda total, *_: log(total)), map=lambda x, a, b: x - a - b
        ),
    }


OPERATIONS = {
    "sum": Operation(_SUM),
    "mean": Operation(_MEAN),
    **_softmaxes(exp_of_negative),
    # An infinite maximum is the answer here, not a NaN.
    "logsumexp": Operation(
        _MAX,
        Sweep(lambda x, a: exp_of_negative(where(x == a, 0.0, x - a)), lambda total, *_: log(total)),
        result=lambda a, b: a + b,
    ),
    "var": Operation(
        _MEAN,
        Sweep(_squared_deviation, lambda total, count, correction: total / maximum(count - correction, 0)),
        result=lambda a, b: b,
        in_float64=True,
    ),
    "cumsum": Operation(_SUM, map=lambda x, a, b: x, in_float64=True, is_scan=True),
    "rms_norm": Operation(
        Sweep(lambda x, _: x * x, _inverse_rms), map=lambda x, a, b: x * a, in_float64=True, is_affine=True
    ),
    "layer_norm": Operation(
        _MEAN,
        Sweep(_squared_deviation, _inverse_rms),
        map=lambda x, a, b: (x - a) * b,
        in_float64=True,
        is_affine=True,
    ),
}
FOR_16_BIT_RESULTS = OPERATIONS | _softmaxes(rough_exp_of_negative)
