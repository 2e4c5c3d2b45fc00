"""Solve rounding problems in slabs of rows, which an executor spreads out."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from blockscale.calibration.fitting.problems import Problem
from blockscale.calibration.fitting.rounding import Factor, plain_factor, round_rows
from blockscale.calibration.tensors import read_floats
from blockscale.errors import BlockscaleError
from blockscale.executor import Executor
from blockscale.files.model import LazyTensor
from blockscale.formats import BlockFormat, Format
from blockscale.kernels.codec import decode_rows, encode_rows
from blockscale.ops.matmul import product
from blockscale.planning.reading import finite_peak

_SLAB_ROWS = 192
_TRUSTED_SHIFT = 1.0  # of the weights' own size; a larger correction is fitted to noise


@dataclass(frozen=True)
class RowsToSolve:
    source: LazyTensor
    start: int
    stop: int
    format: Format
    factor: Factor | None
    divisor: float
    problem: Problem  # with these rows of the shift, and no Hessian


@dataclass(frozen=True)
class Solved:
    name: str
    start: int
    data: np.ndarray
    error: float  # squared, against the aim
    energy: float


def solve(
    problems: Sequence[Problem],
    sources: Mapping[str, LazyTensor],
    formats: Mapping[str, Format],
    executor: Executor,
    divisors: Mapping[str, np.ndarray] = {},
) -> Iterator[Solved]:
    """`divisors` has the tensor scale of each matrix, for those that have one."""

    def slabs() -> Iterator[RowsToSolve]:
        for problem in problems:
            source, fmt = sources[problem.name], formats[problem.name]
            height, factor = source.rows // source.matrices, None
            if isinstance(fmt, BlockFormat):
                factor = problem.hessian.factor(fmt) if problem.hessian else plain_factor(source.columns)
            divisor = float(divisors[problem.name][problem.matrix]) if problem.name in divisors else 1.0
            first = problem.matrix * height
            for row in range(0, height, _SLAB_ROWS):
                stop = min(row + _SLAB_ROWS, height)
                shift = None if problem.shift is None else np.ascontiguousarray(problem.shift[row:stop])
                own = replace(problem, hessian=None, shift=shift)
                yield RowsToSolve(source, first + row, first + stop, fmt, factor, divisor, own)

    with closing(executor.map(_solve_slab, slabs())) as results:
        yield from results


def _solve_slab(slab: RowsToSolve) -> Solved:
    aim = read_floats(slab.source, slab.start, slab.stop)
    finite_peak(slab.source, aim, slab.start)
    gains, transform = slab.problem.gains, slab.problem.transform
    shift = slab.problem.shift if transform is None else product(aim, transform, 1)
    if shift is not None:
        aim = aim + _trusted(shift, aim)
    aim /= np.float32(slab.divisor)
    if isinstance(slab.format, BlockFormat) and slab.factor:
        data = round_rows(
            aim, slab.format, slab.factor if gains is None else slab.factor.rescaled(gains)
        ).data
    else:
        data = encode_rows(aim, slab.format).data
    with np.errstate(all="ignore"):
        error, energy = (
            float(np.square(v, dtype=np.float64).sum()) for v in (aim - decode_rows(data, slab.format), aim)
        )
    if not np.isfinite(error):
        raise BlockscaleError(
            f"{slab.source.name} overflows {slab.format.label}; "
            "give it a wider type with --tensor-type (bf16 or f32)"
        )
    return Solved(slab.source.name, slab.start, data, error * slab.divisor**2, energy * slab.divisor**2)


def _trusted(shift: np.ndarray, weights: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        ratio = np.linalg.norm(shift, axis=1, keepdims=True) / np.linalg.norm(weights, axis=1, keepdims=True)
        return np.where(np.isfinite(ratio), shift / np.maximum(ratio / _TRUSTED_SHIFT, 1), 0)
