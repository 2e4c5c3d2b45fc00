"""Importing this registers `torch.ops.blockscale.mxfp8_scaling_transpose_cast`."""

import torch

from blockscale.mx.checked_cast import checked_cast


@torch.library.custom_op(
    "blockscale::mxfp8_scaling_transpose_cast", mutates_args=("output_rowwise", "output_rowwise_scale_inv")
)
def scaling_transpose_cast(
    input: torch.Tensor,
    scale_inv_colwise: torch.Tensor,
    output_rowwise: torch.Tensor,
    output_rowwise_scale_inv: torch.Tensor,
    rows: int,
    cols: int,
    fp8_dtype: int = 7,
    with_gemm_swizzled_scales: bool = False,
) -> None:
    outputs = output_rowwise, output_rowwise_scale_inv
    checked_cast(input, scale_inv_colwise, *outputs, rows, cols, fp8_dtype, with_gemm_swizzled_scales)
