"""ROCm blocks with chosen levels and scales, and the values that they stand for."""

import ml_dtypes
import numpy as np

from blockscale.formats.packing import pack_planes, pack_stream


def rocm_rows(fmt, levels, scale_bytes):
    """From levels [rows, columns] and scale bytes [rows, groups]: the stored rows, and their values."""
    code_of = {level: fmt.levels.index(level) for level in fmt.levels}
    codes = np.vectorize(code_of.get)(levels).reshape(-1, fmt.block_size)
    packed = pack_planes(codes, 4, 16) if fmt.bits == 4 else pack_stream(codes, fmt.bits)
    data = fmt.join(codes=packed, scales=scale_bytes).view(np.uint8).reshape(len(levels), -1)
    scales = scale_bytes.astype(np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32) / 2
    return data, levels.astype(np.float32) * np.repeat(scales, fmt.group_size, axis=1)
