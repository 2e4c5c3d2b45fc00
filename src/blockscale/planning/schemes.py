"""The compressed-tensors schemes: their tensors, their config, and how blocks part into codes and scales."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.safetensors.writer import Entry
from blockscale.formats import MXFP4, NVFP4, Format
from blockscale.formats.packing import unpack_planes
from blockscale.planning.reading import NO_GGML_ID


@dataclass(frozen=True)
class Scheme:
    format: Format  # for FP4, the GGUF type that has the same codes and scale bytes
    label: str  # compressed-tensors' own
    bits: int
    group_size: int
    has_global_scale: bool = False
    scales_experts: bool = False  # vLLM obeys an expert's global scale, and transformers ignores it

    @property
    def name(self) -> str:
        return self.format.label + "_VLLM" * self.scales_experts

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

    def outputs(self, data: np.ndarray, divisor: float, is_first: bool) -> list[np.ndarray]:
        """Rows of `format` as rows of each entry. Any global scale comes with the first rows alone."""
        codes, scales = self.split(data)
        packed = codes[:, ::2] | codes[:, 1::2] << 4 if self.bits == 4 else codes
        global_scale = [np.array([[1 / divisor]], np.float32)] if self.has_global_scale and is_first else []
        return [packed, scales, *global_scale]

    def split(self, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Codes [rows, columns] and scales [rows, groups], a byte each."""
        blocks = self.format.blocks(data)
        codes = blocks["codes"]
        if self.bits == 4:
            codes = unpack_planes(codes, 4, self.group_size // 2).astype(np.uint8, copy=False)
        return codes.reshape(len(data), -1), blocks["scales"].reshape(len(data), -1)


_MXFP8 = Format("mxfp8", NO_GGML_ID, 32, (("scales", "uint8", 1), ("codes", "uint8", 32)))
_SCHEMES = (
    Scheme(MXFP4, "mxfp4-pack-quantized", 4, 32),
    Scheme(_MXFP8, "mxfp8-quantized", 8, 32),
    Scheme(NVFP4, "nvfp4-pack-quantized", 4, 16, has_global_scale=True),
    Scheme(NVFP4, "nvfp4-pack-quantized", 4, 16, has_global_scale=True, scales_experts=True),
)


def scheme_named(name: str | int) -> Scheme:
    for scheme in _SCHEMES:
        if scheme.name == str(name).upper():
            return scheme
    choices = ", ".join(scheme.name for scheme in _SCHEMES)
    raise BlockscaleError(f"--container safetensors needs -t with one of {choices}; {name!r} is none of them")
