"""The kernels' tiles for each target.

They were chosen by reading compiled code, and none has been timed. `benchmarks/gpu.py --sweep` times others.
"""

from typing import NamedTuple

import torch
from torch.torch_version import TorchVersion


class Tile(NamedTuple):
    height: int
    width: int
    warps: int
    group: int = 1  # programs go down this many tiles before they step to the right
    stages: int = 1
    depth: int = 0  # of a step of the bf16 product


class Tuning(NamedTuple):
    rowwise: Tile
    columnwise: Tile
    transposed: Tile
    operands: Tile  # MXLinear's cast, which finds the scales too
    dequantize: Tile
    matmul: Tile
    scaled_matmul: Tile | None = None  # only where `tl.dot_scaled` becomes a block-scaled instruction
    native: bool = False  # whether the hardware converts to and from FP8 and bf16


# Fits in 64 KiB of shared memory. A cast's thread has 32 or 64 values, over which to spread its scales' cost.
PORTABLE = Tuning(
    rowwise=Tile(32, 128, 4),
    columnwise=Tile(128, 64, 4),
    transposed=Tile(128, 64, 4),
    operands=Tile(128, 64, 4),
    dequantize=Tile(32, 128, 4),
    matmul=Tile(128, 128, 8, group=8, stages=2, depth=32),
)
# Ada too: Triton reaches its FP8 by way of a truncated float16, which changes bytes.
AMPERE = PORTABLE._replace(matmul=Tile(128, 128, 8, group=8, stages=3, depth=64))
# Its FP8 cores take no block scales. Applying them costs two float32 operations for each 32 products,
# which alone take as long as those products in bf16.
HOPPER = PORTABLE._replace(matmul=Tile(128, 256, 8, group=16, stages=3, depth=64), native=True)
BLACKWELL = AMPERE._replace(native=True)
# Waves of 64 take wider tiles. Conversions stay in integers: gfx942's FP8 is another format (FNUZ), and
# gfx950's bytes for Inf and NaN are unchecked.
CDNA = PORTABLE._replace(
    rowwise=Tile(32, 256, 4),
    columnwise=Tile(128, 128, 4),
    dequantize=Tile(32, 256, 4),
    matmul=Tile(256, 128, 8, group=8, stages=2, depth=64),
)
# Not sm_121, for which Triton 3.7 emulates `tl.dot_scaled`.
_SCALED_TILES = {
    100: Tile(128, 128, 4, group=8, stages=3),
    120: Tile(128, 128, 8, group=8, stages=3),
    "gfx950": Tile(128, 128, 4, group=8, stages=2),
}


def tuning_of(arch: int | str) -> Tuning:
    """`arch` is Triton's: a compute capability such as 90, or a name such as "gfx942"."""
    import triton  # late, so that the table can be read without it

    if isinstance(arch, str):
        tuning = CDNA if arch in ("gfx90a", "gfx942", "gfx950") else PORTABLE
    else:
        tuning = BLACKWELL if arch >= 100 else HOPPER if arch == 90 else AMPERE if arch >= 80 else PORTABLE
    is_recent = TorchVersion(triton.__version__) >= "3.6"
    return tuning._replace(scaled_matmul=_SCALED_TILES.get(arch)) if is_recent else tuning


def tuning_for(device: torch.device) -> Tuning:
    gpu = torch.cuda.get_device_properties(device)
    return tuning_of(gpu.gcnArchName.partition(":")[0] if torch.version.hip else 10 * gpu.major + gpu.minor)
