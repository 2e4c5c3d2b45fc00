"""The compressed-tensors layouts: their tensors, their config, and how rows become codes and scales."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.safetensors.writer import Entry
from blockscale.formats import MXFP4, NVFP4, Format
from blockscale.formats.fp4 import Fp4Format
from blockscale.formats.packing import unpack_planes
from blockscale.kernels.codec import encode_rows

NO_GGML_ID = -1


class Rounded(NamedTuple):
    codes: np.ndarray  # uint8 [rows, columns]
    scales: np.ndarray  # uint8 [rows, groups]
    error: float = 0.0  # sum of squared errors
    energy: float = 0.0  # sum of squares


@dataclass(frozen=True)
class Layout:
    format: Format  # for FP4, the GGUF type that has the same codes and scale bytes
    label: str  # compressed-tensors' own
    bits: int
    group_size: int
    has_global_scale: bool = False

    def entries(self, weight: str, rows: int, columns: int) -> list[Entry]:
        """Codes, scales, and any global scale."""
        codes = (
            Entry(f"{weight}_packed", "U8", (rows, columns // 2))
            if self.bits == 4
            else Entry(weight, "F8_E4M3", (rows, columns))
        )
        grid = rows, columns // self.group_size
        if not self.has_global_scale:
            return [codes, Entry(f"{weight}_scale", "U8", grid)]
        return [
            codes,
            Entry(f"{weight}_scale", "F8_E4M3", grid),
            Entry(f"{weight}_global_scale", "F32", (1,)),
        ]

    def config(self, ignore: list[str]) -> dict[str, Any]:
        weights = {
            "num_bits": self.bits,
            "type": "float",
            "symmetric": True,
            "dynamic": False,
            "strategy": "tensor_group" if self.has_global_scale else "group",
            "group_size": self.group_size,
            "scale_dtype": "torch.float8_e4m3fn" if self.has_global_scale else "torch.uint8",
        }
        group = {"targets": ["Linear"], "format": self.label, "input_activations": None, "weights": weights}
        return {
            "quant_method": "compressed-tensors",
            "format": self.label,
            "quantization_status": "compressed",
            "ignore": ignore,
            "config_groups": {"group_0": group},
        }

    def round(self, values: np.ndarray, divisor: float) -> Rounded:
        """Each group of `values / divisor` under the best of the scales near the usual one."""
        if not isinstance(self.format, Fp4Format):
            return _round_to_mxfp8(values.astype(np.float32), self.group_size)
        data, error, energy = encode_rows(values, self.format, search=True, divisor=divisor)
        return Rounded(*self.split(data), error, energy)

    def split(self, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The codes and scales in rows of the GGUF type."""
        blocks = self.format.blocks(data)
        codes = unpack_planes(blocks["codes"], 4, self.group_size // 2).astype(np.uint8, copy=False)
        return codes.reshape(len(data), -1), blocks["scales"].reshape(len(data), -1)

    def pack(self, codes: np.ndarray) -> np.ndarray:
        return codes[:, ::2] | codes[:, 1::2] << 4 if self.bits == 4 else codes


_MXFP8 = Format("mxfp8", NO_GGML_ID, 32, (("scales", "uint8", 1), ("codes", "uint8", 32)))
_LAYOUTS = (
    Layout(MXFP4, "mxfp4-pack-quantized", 4, 32),
    Layout(_MXFP8, "mxfp8-quantized", 8, 32),
    Layout(NVFP4, "nvfp4-pack-quantized", 4, 16, has_global_scale=True),
)


def layout_named(name: str | int) -> Layout:
    for layout in _LAYOUTS:
        if layout.format.label == str(name).upper():
            return layout
    choices = ", ".join(layout.format.label for layout in _LAYOUTS)
    raise BlockscaleError(f"--container safetensors needs -t with one of {choices}; {name!r} is none of them")


def _round_to_mxfp8(values: np.ndarray, group_size: int) -> Rounded:
    """The scale that clips nothing, or the one below where clipping loses less."""
    from blockscale.mx.general import quantize  # FP4 needs none of its modules

    groups = values.reshape(-1, group_size)
    wide, narrow = (quantize(values, "mxfp8_e4m3", scale_rule=rule) for rule in ("rceil", "floor"))
    errors = [_squares(tensor.dequantize().reshape(groups.shape) - groups) for tensor in (wide, narrow)]
    clips = errors[1] < errors[0]
    codes = np.where(clips[:, None], narrow.data.reshape(groups.shape), wide.data.reshape(groups.shape))
    unpadded = np.s_[: len(values), : values.shape[1] // group_size]
    scales = np.where(clips.reshape(len(values), -1), narrow.scales[unpadded], wide.scales[unpadded])
    return Rounded(codes.reshape(values.shape), scales, np.minimum(*errors).sum(), _squares(groups).sum())


def _squares(groups: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", groups, groups, dtype=np.float64)
