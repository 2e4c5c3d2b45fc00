"""The gguf package decodes what we repack; the expected values are worked out from levels and scales."""

import itertools

import gguf
import numpy as np
import pytest
from rocm_data import rocm_rows

from blockscale.formats import (
    F16,
    MXFP4,
    NVFP4,
    Q2_0_ROCMFPX,
    Q3_0_ROCMFPX,
    Q4_0,
    Q4_0_ROCMFP4,
    Q4_0_ROCMFP4_FAST,
    Q4_1,
    Q5_0,
    Q5_1,
    Q6_0_ROCMFPX,
    Q6_K,
    Q8_0,
    Q8_0_ROCMFPX,
    ROCM_FORMATS,
)
from blockscale.jobs.export_repack import TARGETS, always_fits, repack


def fits(data, values, source, target):
    repacked = repack(data, source, target)
    if repacked is not None:
        decoded = gguf.dequantize(repacked, gguf.GGMLQuantizationType(target.ggml_id))
        np.testing.assert_array_equal(decoded, values)
        assert not target.invalid_blocks(repacked).any()
    return repacked is not None


def test_targets_are_in_order_of_size():
    assert list(TARGETS) == sorted(TARGETS, key=lambda fmt: fmt.bits_per_weight)


@pytest.mark.parametrize(
    ("source", "smallest"),
    [
        (Q4_0_ROCMFP4, F16),
        (Q4_0_ROCMFP4_FAST, Q5_0),
        (Q2_0_ROCMFPX, NVFP4),
        (Q3_0_ROCMFPX, NVFP4),
        (Q6_0_ROCMFPX, F16),
        (Q8_0_ROCMFPX, Q8_0),
    ],
    ids=lambda fmt: fmt.name,
)
def test_the_guarantees_hold_for_every_level_under_every_scale(source, smallest):
    scales = np.repeat(np.arange(127), 256 // source.group_size).reshape(127, -1)
    scales[:, 0] = 1  # unequal neighbours
    scales = np.vstack([scales, scales[:, ::-1]])
    data, values = rocm_rows(source, np.resize(source.levels, (len(scales), 256)), scales)
    guaranteed = [target for target in TARGETS if always_fits(source, target)]
    assert guaranteed[0] == smallest
    assert F16 in guaranteed
    assert all(fits(data, values, source, target) for target in guaranteed)


@pytest.mark.parametrize(
    ("source", "levels", "scales", "smallest"),
    [
        (Q4_0_ROCMFP4, [0], [0], MXFP4),
        (Q2_0_ROCMFPX, [4, -1], [0, 8], MXFP4),  # a scale of 0 under levels that are not
        (Q4_0_ROCMFP4_FAST, [1, -3, 8], [64], MXFP4),
        (Q4_0_ROCMFP4_FAST, [1, -2, 4], [12], MXFP4),  # as 3, -6 and 12
        (Q4_0_ROCMFP4_FAST, [1, -3, 8], [9], Q4_0),  # +8 needs a negative d
        (Q4_0_ROCMFP4_FAST, [2, -10, 10], [9], Q4_0),
        (Q4_0_ROCMFP4_FAST, [1, -8, 8], [9], NVFP4),
        (Q4_0_ROCMFP4_FAST, [1, -4, 10], [9], Q4_1),
        (Q4_0_ROCMFP4_FAST, [1, -10, 10], [9], Q5_0),
        (Q8_0_ROCMFPX, [-3, 0, 1, 28], [9], Q5_1),
        (Q4_0_ROCMFP4, [1, -10, 10], [1, 39], Q6_K),  # steps of 1 and 120
        (Q4_0_ROCMFP4, [1, -10, 10], [81, 110], Q6_K),  # large steps with a large common divisor
        (Q4_0_ROCMFP4, [1, -10, 10], [1, 47], Q6_K),  # 240 is 120 times doubled levels
        (Q4_0_ROCMFP4, [1, -10, 10], [1, 52], Q6_K),  # 384 is -128 times -3
        (Q4_0_ROCMFP4, [1, -10, 10], [1, 53], F16),
        (Q6_0_ROCMFPX, [1, -32, 31], [1, 40], Q6_K),  # 128 is -128 under a negative d
        (Q6_0_ROCMFPX, [1, -32, 31], [1, 41], F16),
        (Q8_0_ROCMFPX, [1, -128, 127], [126], Q8_0),
    ],
    ids=lambda item: getattr(item, "name", None),
)
def test_the_smallest_type_for_rows_worked_by_hand(source, levels, scales, smallest):
    data, values = rocm_rows(
        source, np.resize(levels, (1, 256)), np.resize(scales, (1, 256 // source.group_size))
    )
    assert next(target for target in TARGETS if fits(data, values, source, target)) == smallest


@pytest.mark.parametrize(("source", "last"), [(Q4_0_ROCMFP4, 48), (Q6_0_ROCMFPX, 40)], ids=["fp4", "fp6"])
def test_q6_k_holds_the_scale_bytes_that_the_manual_promises(source, last):
    rng = np.random.default_rng(4)
    scales = rng.integers(0, last + 1, (500, 16))
    data, values = rocm_rows(source, rng.choice(source.levels, (500, 256)), scales)
    assert fits(data, values, source, Q6_K)


def test_whatever_is_repacked_is_exact():
    rng, outcomes = np.random.default_rng(3), set()
    for source, _ in itertools.product(ROCM_FORMATS, range(40)):
        levels = rng.choice(rng.choice(source.levels, rng.integers(1, 5)), (1, 256))
        near = (rng.integers(127) + rng.integers(-20, 20, rng.integers(1, 4))).clip(0, 126)
        data, values = rocm_rows(source, levels, rng.choice(near, (1, 256 // source.group_size)))
        outcomes |= {(target, fits(data, values, source, target)) for target in TARGETS}
    assert outcomes == set(itertools.product(TARGETS, (True, False))) - {(F16, False)}
