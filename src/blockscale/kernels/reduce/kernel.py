"""The reduction kernels: an operation on a walk, over a whole array or one contiguous row."""

from collections.abc import Callable
from typing import Any

from blockscale.kernels.reduce.geometry import (
    COUNT,
    KEPT,
    LANE_OUT_STRIDE,
    LANE_SIZE,
    LANE_STRIDE,
    PIECE,
    RECORD_WORDS,
    REDUCED,
    SEGMENTS,
    STRIP,
    UNITS,
    Walk,
)
from blockscale.kernels.reduce.operations import FOR_16_BIT_RESULTS, OPERATIONS, Sweep
from blockscale.kernels.reduce.walks import AcrossWalker, AlongWalker, combiner, locate
from blockscale.simd.vector import (
    ELEMENTS,
    F32,
    F64,
    I64,
    Ptr,
    compiled,
    convert,
    minimum,
    native_lanes,
    pointer,
    splat,
    stack,
    traced,
    vectors,
)


def _pass_runner(walker: AlongWalker | AcrossWalker, sweep: Sweep, number: int) -> Callable[..., bool]:
    """Compiled `run(...)`, which leaves the pass's statistic in `found`.

    A slice in several segments takes one launch, or stage, for each pass. At its own stage a pass only
    stores its segment's total, and returns False; at later stages it combines those totals in order.
    """
    accumulate, (neutral, combine) = walker.accumulator(sweep), combiner(sweep)
    finish, working = traced(lambda *operands: sweep.finish(*operands)), walker.working
    width_in_vectors, lanes, is_scan = walker.vectors, native_lanes(), walker.operation.is_scan

    @compiled
    def run(
        x: Ptr, record: Ptr, part: tuple, stage: int, partials: Ptr, parameter: float, a: Ptr, found: Ptr
    ) -> bool:
        width, segment, first, last = part
        segments, used = record[SEGMENTS], (width + lanes - 1) // lanes
        totals, mine = stack(width_in_vectors, F64), partials + number * segments * width_in_vectors
        if stage == number if segments > 1 else not is_scan:
            accumulate(x, record, width, first, last, a, totals)
            if segments > 1:
                for j in range(used):
                    mine[segment * width_in_vectors + j] = totals[j]
                return False
        else:
            for j in range(used):
                totals[j] = neutral
            for other in range(segment if is_scan else segments):
                for j in range(used):
                    totals[j] = combine(totals[j], mine[other * width_in_vectors + j])
        for j in range(used):
            found[j] = convert(finish(totals[j], splat(record[COUNT], F64), splat(parameter, F64)), working)
        return True

    return run


def _body(name: str, source: str, target: str, walk: Walk) -> Callable[..., None]:
    source_type, target_type = ELEMENTS[source], ELEMENTS[target]
    operation = (FOR_16_BIT_RESULTS if target_type.bits == 16 else OPERATIONS)[name]
    walker = (AcrossWalker if walk.across else AlongWalker)(operation, walk, target_type)
    working, width_in_vectors, lanes, put = walker.working, walker.vectors, native_lanes(), walker.put
    across, maps, has_second = walk.across, operation.map is not None, operation.second is not None
    first_pass = _pass_runner(walker, operation.first, 0)
    second_pass = _pass_runner(walker, operation.second or operation.first, 1)
    apply, result = walker.applier(), traced(lambda a, b: operation.result(a, b))
    affine_type, final_stage = F64 if target_type == F64 else F32, 1 + has_second
    room_for_a = width_in_vectors + walker.kept_terms // lanes

    @compiled
    def body(start: int, stop: int, memory: tuple, record: Ptr, stage: int, parameter: float) -> None:
        source_start, out_start, weight, bias, partial_memory = memory
        affine = pointer(weight, affine_type), pointer(bias, affine_type)
        a, b = stack(room_for_a, working), stack(width_in_vectors, working)
        segments, units, size = record[SEGMENTS], record[UNITS], record[LANE_SIZE]
        for item in range(start, stop):
            task, segment, first, last = item, 0, 0, units
            if segments > 1:
                task, segment = divmod(item, segments)
                first, last = units * segment // segments, units * (segment + 1) // segments
                if segment > 0 and stage == final_stage and not maps:
                    continue
            outer, strip = divmod(task, (size + STRIP - 1) // STRIP) if across else (task, 0)
            offset, out_offset = locate(record + KEPT, outer)
            x = pointer(source_start, source_type) + (offset + strip * STRIP * record[LANE_STRIDE])
            out = pointer(out_start, target_type) + (out_offset + strip * STRIP * record[LANE_OUT_STRIDE])
            width = minimum(STRIP, size - strip * STRIP) if across else 1
            part = width, segment, first, last
            partials = vectors(partial_memory, F64) + task * 2 * segments * width_in_vectors
            if not first_pass(x, record, part, stage, partials, parameter, a, a):
                continue
            if has_second:  # noqa: SIM102  (a branch on a lone constant is dropped before typing)
                if not second_pass(x, record, part, stage, partials, parameter, a, b):
                    continue
            if maps:
                apply(x, out, record, width, first, last, a, b, affine)
            else:
                for j in range((width + lanes - 1) // lanes):
                    put(out, record[LANE_OUT_STRIDE], j * lanes, width - j * lanes, result(a[j], b[j]))

    return body


def reduction(name: str, source: str, target: str, walk: Walk) -> Callable[..., None]:
    body = _body(name, source, target, walk)

    def reduce(
        start: int,
        stop: int,
        x: Ptr,
        out: Ptr,
        weight: Ptr,
        bias: Ptr,
        partials: Ptr,
        record: Ptr,
        stage: int,
        parameter: float,
    ) -> None:
        body(start, stop, (x, out, weight, bias, partials), pointer(record, I64), stage, parameter)

    return reduce


def row_reduction(name: str, dtype: str) -> Callable[..., Any]:
    """With only the arguments that the operation takes."""
    body = _body(name, dtype, dtype, Walk(across=False, gathers=False, scatters=False))

    @compiled
    def row(x: Ptr, count: int, out: Ptr, weight: Ptr, bias: Ptr, parameter: float) -> None:
        record = stack(RECORD_WORDS, I64, 0)
        record[LANE_SIZE], record[LANE_STRIDE], record[LANE_OUT_STRIDE], record[COUNT] = count, 1, 1, count
        record[UNITS], record[SEGMENTS], record[KEPT], record[REDUCED] = (count + PIECE - 1) // PIECE, 1, 0, 0
        body(0, 1, (x, out, weight, bias, out), record, 0, parameter)

    def plain(x: Ptr, count: int, out: Ptr) -> None:
        row(x, count, out, x, x, 0.0)

    def variance(x: Ptr, count: int, out: Ptr, correction: float) -> None:
        row(x, count, out, x, x, correction)

    def norm(x: Ptr, count: int, out: Ptr, weight: Ptr, bias: Ptr, epsilon: float) -> None:
        row(x, count, out, weight, bias, epsilon)

    return norm if OPERATIONS[name].is_affine else variance if name == "var" else plain
