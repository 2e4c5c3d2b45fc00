"""ROCmFP4 from bf16 without importance, by table: one addition tries a value under 16 scales.

The sums are rounded, so a block whose best scale is not clear is left to the search: a few in a hundred.
Each step runs over a batch of blocks, since within one group it would wait for the step before.
"""

from collections.abc import Callable

from blockscale.formats.rocm import LAST_SCALE, SCALES, RocmFormat
from blockscale.kernels.codecs.rocm_tables import (
    COLUMNS,
    FIRST,
    FLOOR,
    LAST_CLASS,
    LEAST_PEAK,
    LIMIT,
    OCTAVE,
    PLACE,
    WINDOW,
    margin,
    tables_for,
)
from blockscale.simd.vector import (
    F32,
    F64,
    I16,
    I32,
    I64,
    U8,
    U16,
    Ptr,
    Vec,
    add_saturating,
    bitcast,
    convert,
    embedded,
    extreme_lane,
    lane_bits,
    load,
    lookup,
    maximum,
    minimum,
    multiply_add,
    native_lanes,
    pointer,
    splat,
    stack,
    store,
    sum_lanes,
    traced,
    trailing_zeros,
    where,
)

_BATCH = 16  # blocks
_BATCH_VALUES, _BATCH_GROUPS, _BATCH_WORDS = 32 * _BATCH, 2 * _BATCH, 8 * _BATCH


def encoder_by_table(fmt: RocmFormat) -> Callable[..., int]:
    tables, size, groups, block_bytes = tables_for(fmt), fmt.group_size, fmt.groups, fmt.block_bytes

    @traced
    def place(x: Ptr, rows: Ptr, window: Ptr) -> None:
        """`rows` gets each value's offset in the table, in words of 8 bytes."""
        magnitudes = load(x, size) & 0x7FFF
        peak = convert(extreme_lane(magnitudes, "max"), I64)
        octaves = maximum(peak - LAST_CLASS, 0) // OCTAVE
        entry = embedded(tables.windows) + 4 * maximum(peak - OCTAVE * octaves - LEAST_PEAK, 0)
        floor, first = splat(entry[FLOOR] + OCTAVE * octaves, U16, size), entry[FIRST] + 8 * octaves
        store(rows, (maximum(magnitudes, floor) - floor) * (COLUMNS // 4))
        is_covered = (peak >= LEAST_PEAK) & (first + (WINDOW - 1) <= LAST_SCALE)
        window[PLACE], window[FIRST] = entry[PLACE], where(is_covered, first, 0)
        window[LIMIT] = where(is_covered, entry[LIMIT], 0)

    @traced
    def add_errors(rows: Ptr, window: Ptr) -> Vec:
        first = embedded(tables.errors) + window[PLACE]
        terms = [load(first + 4 * convert(rows[i], I64), WINDOW) for i in range(size)]
        for i in range(2, size):
            terms[i % 2] = add_saturating(terms[i % 2], terms[i])
        return add_saturating(terms[0], terms[1])

    @traced
    def choose(errors: Vec, window: Ptr) -> Vec:
        """The best scale byte, or 0 if it is not clear."""
        least = extreme_lane(errors, "min")
        rivals = lane_bits(errors <= add_saturating(splat(least, U16, WINDOW), margin(fmt)))
        is_clear = ((rivals & (rivals - 1)) == 0) & (convert(least, I32) < window[LIMIT])
        return where(is_clear, trailing_zeros(rivals) + window[FIRST], 0)

    def codes_of(x: Ptr, scale: Vec, lanes: int, sums: Ptr) -> Vec:
        bits, steps = load(x, lanes), pointer(embedded(tables.steps), I32) + 8 * scale
        magnitudes = bitcast(bits & 0x7FFF, I16)
        passed = [magnitudes > bitcast(splat(steps[i], I32, lanes // 2), I16) for i in range(7)]
        index = -sum((where(own, splat(-1, I16, lanes), 0) for own in passed), splat(0, I16, lanes))
        levels, pairs = bitcast(lookup(fmt.levels[:8], bitcast(index, U8)), I32), bitcast(magnitudes, I32)
        for i, (level, value) in enumerate(
            ((levels & 0xFFFF, pairs << 16), (levels >> 16, pairs & -0x10000))
        ):
            miss = multiply_add(convert(level, F32), -embedded(SCALES)[scale], bitcast(value, F32))
            for n, own in ((i, miss), (2 + i, bitcast(value, F32))):
                sums[n] = multiply_add(own, own, sums[n])
        return index | where(passed[0], bitcast(bits >> 12, I16) & 8, 0)

    lanes = min(2 * native_lanes(), 16)

    @traced
    def write_block(x: Ptr, scales: Ptr, block: Ptr, sums: Ptr) -> None:
        for i in range(0, 16, lanes):
            low, high = (codes_of(x + (i + half), scales[half // size], lanes, sums) for half in (0, 16))
            store(block + i, low | high << 4)
        for group in range(groups):
            block[16 + group] = scales[group]

    float_lanes = lanes // 2

    def encode(source: Ptr, blocks: int, out: Ptr, totals: Ptr, unclear: Ptr) -> int:
        """Gives the number of blocks that it left out, and lists in `unclear`. `totals` is encode.py's."""
        rows, windows = stack(_BATCH_VALUES, U16, 0), stack(_BATCH_WORDS, I32, 0)
        errors, scales = stack(_BATCH_GROUPS, U16, WINDOW), stack(_BATCH_GROUPS, I32, 0)
        error, energy, left_out = splat(0.0, F64, float_lanes), splat(0.0, F64, float_lanes), 0
        for first in range(0, blocks, _BATCH):
            x, count = pointer(source, U16) + 32 * first, minimum(_BATCH, blocks - first)
            for group in range(count * groups):
                place(x + group * size, rows + group * size, windows + 4 * group)
            for group in range(count * groups):
                errors[group] = add_errors(rows + group * size, windows + 4 * group)
            for group in range(count * groups):
                scales[group] = choose(errors[group], windows + 4 * group)
            sums = stack(4, F32, float_lanes)
            sums[0] = sums[1] = sums[2] = sums[3] = 0.0
            for block in range(count):
                own = scales + block * groups
                if own[0] == 0 or own[groups - 1] == 0:
                    pointer(unclear, I64)[left_out] = first + block
                    left_out += 1
                else:
                    write_block(x + 32 * block, own, out + (first + block) * block_bytes, sums)
            error, energy = error + convert(sums[0] + sums[1], F64), energy + convert(sums[2] + sums[3], F64)
        pointer(totals, F64)[0], pointer(totals, F64)[1] = sum_lanes(error), sum_lanes(energy)
        return left_out

    return encode
