"""What the bytes mean: a record per format, and a plain NumPy reference for each that we encode."""

from blockscale.formats.foreign import F8_E4M3, Q2_0, UNDECODED_ROCM_FORMATS
from blockscale.formats.fp4 import MXFP4, NVFP4
from blockscale.formats.iq3 import IQ3_S, IQ3_XXS
from blockscale.formats.iq4 import IQ4_NL, IQ4_XS
from blockscale.formats.kquants import Q2_K, Q3_K, Q4_K, Q5_K, Q6_K
from blockscale.formats.record import FORMATS, BlockFormat, FloatFormat, Format
from blockscale.formats.record import format_named as format_named
from blockscale.formats.rocm import (
    Q2_0_ROCMFPX,
    Q3_0_ROCMFPX,
    Q4_0_ROCMFP4,
    Q4_0_ROCMFP4_FAST,
    Q6_0_ROCMFPX,
    Q8_0_ROCMFPX,
)
from blockscale.formats.uniform import Q4_0, Q4_1, Q5_0, Q5_1, Q8_0

F32 = FloatFormat("f32", 0, 1, (("value", "float32", 1),))
F16 = FloatFormat("f16", 1, 1, (("value", "float16", 1),))
BF16 = FloatFormat("bf16", 30, 1, (("value", "bfloat16", 1),))

FLOAT_FORMATS = (F32, F16, BF16)
ROCM_FORMATS = (Q4_0_ROCMFP4, Q4_0_ROCMFP4_FAST, Q2_0_ROCMFPX, Q3_0_ROCMFPX, Q6_0_ROCMFPX, Q8_0_ROCMFPX)
FORK_FORMATS = (*ROCM_FORMATS, *UNDECODED_ROCM_FORMATS)  # all that stock llama.cpp refuses
BLOCK_FORMATS: tuple[BlockFormat, ...] = (
    *ROCM_FORMATS,
    *(MXFP4, NVFP4),
    *(Q4_0, Q4_1, Q5_0, Q5_1, Q8_0),
    *(Q2_K, Q3_K, Q4_K, Q5_K, Q6_K),
    *(IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS),
)
FORMATS.update({fmt.name: fmt for fmt in (*BLOCK_FORMATS, *FLOAT_FORMATS)})


def format_with_id(ggml_id: int) -> Format | None:
    """Ours by the forks' ids, or a stock type that we only read; None if unknown."""
    for fmt in (*FORMATS.values(), Q2_0, F8_E4M3):
        if fmt.ggml_id == ggml_id:
            return fmt
    from gguf.constants import GGML_QUANT_SIZES  # slow to import, and seldom needed

    for stock, (block_size, block_bytes) in GGML_QUANT_SIZES.items():
        if stock == ggml_id:
            block_bytes = 36 if stock.name == "Q8_1" else block_bytes  # the package still has its old size
            return Format(stock.name.lower(), ggml_id, block_size, (("bytes", "uint8", block_bytes),))
    return None
