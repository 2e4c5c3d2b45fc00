"""Rounding to MXFP8, which is no GGUF type and so has no codec."""

import numpy as np

from blockscale.formats import Format
from blockscale.kernels.codec import Encoded
from blockscale.mx.general import quantize


def encode_mxfp8(values: np.ndarray, fmt: Format) -> Encoded:
    """Under the scale that clips nothing, or the one below where clipping loses less."""
    groups = values.reshape(-1, fmt.block_size)
    wide, narrow = (quantize(values, "mxfp8_e4m3", scale_rule=rule) for rule in ("rceil", "floor"))
    errors = [_squares(tensor.dequantize().reshape(groups.shape) - groups) for tensor in (wide, narrow)]
    clips = (errors[1] < errors[0])[:, None]
    unpadded = np.s_[: len(values), : values.shape[1] // fmt.block_size]
    blocks = np.empty(len(groups), fmt.layout)
    blocks["codes"] = np.where(clips, narrow.data.reshape(groups.shape), wide.data.reshape(groups.shape))
    blocks["scales"] = np.where(clips, *(tensor.scales[unpadded].reshape(-1, 1) for tensor in (narrow, wide)))
    data = blocks.view(np.uint8).reshape(len(values), -1)
    return Encoded(data, float(np.minimum(*errors).sum()), float(_squares(groups).sum()))


def _squares(groups: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", groups, groups, dtype=np.float64)
