"""Run a reduction on NumPy arrays."""

from typing import Any

import numpy as np

from blockscale.kernels.reduce.geometry import STRIP, geometry
from blockscale.simd.buffers import address_of
from blockscale.simd.cache import load_kernel
from blockscale.simd.pool import Launch

# Passes over each slice, and whether the result has the input's shape. operations.py has the formulas,
# but importing it would import Numba.
SHAPES = {
    "sum": (1, False),
    "mean": (1, False),
    "var": (2, False),
    "logsumexp": (2, False),
    "softmax": (2, True),
    "log_softmax": (2, True),
    "cumsum": (1, True),
    "rms_norm": (1, True),
    "layer_norm": (2, True),
}
_ELEMENTS_PER_GRAIN = 2**16


def reduction_launches(
    out: np.ndarray,
    name: str,
    x: np.ndarray,
    dims: tuple[int, ...],
    parameter: float = 0.0,
    weight: np.ndarray | None = None,
    bias: np.ndarray | None = None,
) -> tuple[list[Launch], object]:
    """The launches, and memory that must outlive them.

    `out` is contiguous. So are `weight` and `bias`: float32, or float64 for a float64 result.
    """
    if out.size == 0:
        return [], None
    passes, maps = SHAPES[name]
    plan = geometry(x.shape, tuple(stride // x.itemsize for stride in x.strides), dims, maps)
    kernel = load_kernel("kernels.reduce.kernel:reduction", name, x.dtype.name, out.dtype.name, plan.walk)
    items, stages, partials = plan.tasks * plan.segments, 1, None
    if plan.segments > 1:
        stages, partials = passes + 1, np.empty((items, 2, STRIP if plan.walk.across else kernel.isa.lanes))
    addresses = tuple(map(address_of, (x, out, weight, bias, partials, plan.record)))
    grain = max(1, _ELEMENTS_PER_GRAIN // max(plan.elements, 1))
    launches = [Launch(kernel, items, (*addresses, stage, parameter), grain) for stage in range(stages)]
    return launches, (plan, partials)


def reduce_into(out: np.ndarray, name: str, x: np.ndarray, dims: tuple[int, ...], *options: Any) -> None:
    launches, _memory = reduction_launches(out, name, x, dims, *options)
    for launch in launches:
        launch.run()
