"""Seeded inputs that reach the encoders' corners."""

import ml_dtypes
import numpy as np

from blockscale.formats.rocm import SCALES


def awkward_rows(seed, columns=256, each=3):
    """Finite rows: ordinary, heavy-tailed, tiny, sparse, constant, and on or beside rounding ties."""
    rng = np.random.default_rng(seed)
    shape = (each, columns)

    def normal(scale):
        return rng.standard_normal(shape) * scale

    group_scales = np.repeat(SCALES[rng.integers(1, 100, (each, columns // 32))], 32, axis=1)
    ties = (rng.integers(-24, 25, shape) / 2 * group_scales).astype(np.float32)
    rows = [
        *(normal(scale) for scale in (1e-20, 1e-4, 0.003, 0.02, 1, 300)),
        normal(0.05).astype(ml_dtypes.bfloat16).astype(np.float32),
        rng.standard_t(2, shape) * 0.02,
        np.abs(normal(0.1)),
        -np.abs(normal(0.1)),
        np.where(rng.random(shape) < 0.1, normal(0.1), 0),
        np.repeat(rng.standard_normal((each, columns // 32)), 32, axis=1),
        np.where(rng.random(shape) < 0.5, 0.0, -0.0),
        ties,
        (ties.view(np.int32) + rng.integers(-2, 3, shape, np.int32) * (ties != 0)).view(np.float32),
        # Just under a power of two, where MXFP4's logarithm rounds up.
        np.repeat(2.0 ** rng.integers(-30, 12, (each, columns // 32)), 32, axis=1)
        * (1 - np.repeat(rng.integers(0, 24, (each, columns // 32)), 32, axis=1) * 2.0**-24),
    ]
    return rng.permutation(np.concatenate(rows).astype(np.float32))


def hostile_rows(seed, columns=256):
    """Rows that only the ROCm types define: subnormal, huge, NaN and Inf."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((24, columns)) * 10.0 ** rng.uniform(-44, 37.5, (24, 1))
    x[:8] = rng.standard_normal((8, columns)) * 2.0 ** rng.uniform(10, 42, (8, columns))
    x[16:][rng.random((8, columns)) < 0.02] = np.nan
    x[20:][rng.random((4, columns)) < 0.02] = -np.inf
    return x.astype(np.float32)


def importances(seed, columns=256):
    rng = np.random.default_rng(seed)
    ordinary = rng.lognormal(0, 2, columns).astype(np.float32)
    holed = np.where(rng.random(columns) < 0.3, 0, ordinary)
    holed[32:96] = 0
    return [None, ordinary, holed, (10.0 ** rng.uniform(-30, 10, columns)).astype(np.float32)]
