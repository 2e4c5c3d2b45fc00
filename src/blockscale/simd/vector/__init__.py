"""All of the vector layer that a kernel imports. See bridge.py for the two kinds of kernel code."""

from blockscale.simd.vector.arithmetic import (
    INFINITY,
    ROUNDER,
    any_lane,
    bitcast,
    clamp,
    is_finite,
    lane_numbers,
    maximum,
    minimum,
    multiply_add,
    native_lanes,
    pinned,
    reciprocal,
    round_away,
    splat,
    sqrt,
    where,
)
from blockscale.simd.vector.bridge import compiled, traced, unroll_loops
from blockscale.simd.vector.elementary import exp_of_negative, log, rough_exp_of_negative
from blockscale.simd.vector.halves import narrow, round_to, widen
from blockscale.simd.vector.memory import (
    Ptr,
    address,
    fence,
    gather,
    load,
    load_first,
    pointer,
    prefetch,
    scatter,
    stack,
    store,
    store_first,
    store_past_cache,
    take,
    vectors,
)
from blockscale.simd.vector.products import (
    dot_bf16_pairs,
    ByteDot,
    narrow_to_bf16_pair,
    prefers_signed_bytes,
)
from blockscale.simd.vector.shuffles import (
    fold,
    lane,
    lanes_of,
    lookup,
    max_lane,
    shuffle,
    sum_lanes,
    transpose,
)
from blockscale.simd.vector.values import (
    BF16,
    ELEMENTS,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    Element,
    Vec,
    VecLike,
    building,
    convert,
)
