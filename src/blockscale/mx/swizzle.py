"""Scales to and from the tiled order that block-scaled GEMMs read."""

from collections.abc import Sequence

from blockscale.arrays import Array, as_operand, check_bytes, matrix_shape
from blockscale.errors import BlockscaleError
from blockscale.formats.microscaling import scale_shape
from blockscale.mx.operations import rearranged, scale_counts


def swizzle_scales(
    scales: Array, shape: Sequence[int], *, columnwise: bool = False, block_size: int = 32
) -> Array:
    """The compact scales, padded or not, of a tensor of `shape`, in GEMM order. Padding becomes zero."""
    return _rearrange(scales, shape, columnwise, block_size, swizzle=True)


def unswizzle_scales(
    scales: Array, shape: Sequence[int], *, columnwise: bool = False, block_size: int = 32
) -> Array:
    """The inverse of `swizzle_scales`. The result is padded with zeros."""
    return _rearrange(scales, shape, columnwise, block_size, swizzle=False)


def _rearrange(
    scales: Array, shape: Sequence[int], columnwise: bool, block_size: int, swizzle: bool
) -> Array:
    scales = as_operand(scales, "scales")
    check_bytes(scales.dtype, "scales")
    if block_size not in (16, 32):
        raise BlockscaleError(f"block_size is {block_size}; use 32, or 16 for NVFP4")
    if not shape or matrix_shape(shape)[0 if columnwise else 1] % block_size:
        raise BlockscaleError(
            f"shape {tuple(shape)} does not split into blocks of {block_size}; "
            "pass the quantized tensor's shape"
        )
    padded = scale_shape(*matrix_shape(shape), columnwise, block_size)
    unpadded = scale_counts(shape, columnwise, block_size)[:: -1 if columnwise else 1]
    if tuple(scales.shape) != padded and not (swizzle and tuple(scales.shape) == unpadded):
        raise BlockscaleError(
            f"scales has shape {tuple(scales.shape)}, but a tensor of shape {tuple(shape)} has {padded}; "
            "check shape, columnwise and block_size"
        )
    return rearranged(scales, shape, columnwise, block_size, swizzle)
