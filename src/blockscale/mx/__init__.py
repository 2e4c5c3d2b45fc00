"""Microscaling tensors with TransformerEngine's names and bytes, for NumPy arrays and torch tensors."""

from blockscale.mx.dtypes import DType
from blockscale.mx.general import MXTensor, quantize
from blockscale.mx.quantizer import MXFP8Quantizer
from blockscale.mx.swizzle import swizzle_scales, unswizzle_scales
from blockscale.mx.tensor import MXFP8Tensor
from blockscale.mx.transpose import mxfp8_scaling_transpose_cast

__all__ = [
    "DType",
    "MXFP8Quantizer",
    "MXFP8Tensor",
    "MXTensor",
    "mxfp8_scaling_transpose_cast",
    "quantize",
    "swizzle_scales",
    "unswizzle_scales",
]
