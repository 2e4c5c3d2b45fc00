"""The kernels' tiles for each target. None has been measured."""

from typing import NamedTuple

import torch


class Tile(NamedTuple):
    height: int
    width: int
    warps: int
    group: int = 1  # programs go down this many tiles before they step to the right
    stages: int = 1


class Tuning(NamedTuple):
    rowwise: Tile
    columnwise: Tile
    transposed: Tile
    dequantize: Tile
    matmul: Tile
    depth: int  # of a step of the product
    native: bool  # whether the hardware converts to and from FP8 and bf16


HOPPER = Tuning(
    rowwise=Tile(32, 128, 4),
    columnwise=Tile(128, 64, 4),
    transposed=Tile(128, 64, 4),
    dequantize=Tile(32, 128, 4),
    matmul=Tile(128, 256, 8, group=16, stages=3),
    depth=64,
    native=True,
)
# Fits in 64 KiB of shared memory. Integer conversions also suit AMD, whose FP8 differs by generation.
PORTABLE = HOPPER._replace(matmul=Tile(128, 128, 8, group=8, stages=2), depth=32, native=False)


def tuning_for(device: torch.device) -> Tuning:
    is_hopper = torch.version.cuda is not None and torch.cuda.get_device_capability(device) == (9, 0)
    return HOPPER if is_hopper else PORTABLE
