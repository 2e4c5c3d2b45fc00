"""Kernels over plain floats: conversion, and the largest magnitude."""

from collections.abc import Callable

from blockscale.formats import FloatFormat
from blockscale.simd.vector import (
    ELEMENTS,
    F32,
    F64,
    I32,
    Ptr,
    Vec,
    bitcast,
    convert,
    load,
    load_first,
    max_lane,
    maximum,
    native_lanes,
    pointer,
    round_to,
    splat,
    store,
    store_first,
    sum_lanes,
    traced,
)


def converter(source_format: FloatFormat, target_format: FloatFormat) -> Callable[..., None]:
    source_type, target_type = ELEMENTS[source_format.dtype.name], ELEMENTS[target_format.dtype.name]
    lanes, stores = native_lanes(), source_type != target_type

    @traced
    def squares(v: Vec) -> tuple[Vec, Vec]:
        miss = v - round_to(v, target_type) if stores and target_type != F32 else splat(0.0)
        return convert(miss * miss, F64), convert(v * v, F64)

    def convert_floats(source: Ptr, count: int, out: Ptr, sums: Ptr) -> None:
        """`sums` gets the squared error and the squared input. Equal types only measure."""
        x, y = pointer(source, source_type), pointer(out, target_type)
        whole = count - count % lanes
        v = load_first(x + whole, count - whole)
        if stores:
            store_first(y + whole, v, count - whole)
        total_error, total_energy = squares(v)
        for i in range(0, whole, lanes):
            v = load(x + i)
            if stores:
                store(y + i, v)
            error, energy = squares(v)
            total_error, total_energy = total_error + error, total_energy + energy
        pointer(sums, F64)[0] = sum_lanes(total_error)
        pointer(sums, F64)[1] = sum_lanes(total_energy)

    return convert_floats


@traced
def _as_float(magnitude_bits: Vec) -> Vec:
    return convert(bitcast(max_lane(magnitude_bits), F32), F64)


def range_finder(source_format: FloatFormat) -> Callable[..., float]:
    source_type, lanes = ELEMENTS[source_format.dtype.name], native_lanes()

    def largest_magnitude(source: Ptr, count: int) -> float:
        """As integers, magnitudes keep their order and NaN is the largest."""
        x = pointer(source, source_type)
        whole = count - count % lanes
        largest = bitcast(abs(load_first(x + whole, count - whole)), I32)
        for i in range(0, whole, lanes):
            largest = maximum(largest, bitcast(abs(load(x + i)), I32))
        return _as_float(largest)

    return largest_magnitude
