"""TransformerEngine's type numbers."""

from enum import IntEnum

from blockscale.formats.microscaling import MXFP8_E4M3, MXFP8_E5M2, MicroFormat, e8m0_rule


class DType(IntEnum):
    kByte = 0
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat8E8M0 = 9
    kFloat4E2M1 = 10


FP8_FORMATS: dict[int, MicroFormat] = {DType.kFloat8E4M3: MXFP8_E4M3, DType.kFloat8E5M2: MXFP8_E5M2}
FP8_RULES = {number: e8m0_rule("rceil", fmt.element) for number, fmt in FP8_FORMATS.items()}


def fp8_format(fp8_dtype: int) -> MicroFormat:
    if fp8_dtype not in FP8_FORMATS:
        raise TypeError(f"fp8_dtype is {fp8_dtype!r}; use DType.kFloat8E4M3 or DType.kFloat8E5M2")
    return FP8_FORMATS[fp8_dtype]
