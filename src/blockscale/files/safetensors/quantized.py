"""Already quantized checkpoints. Each tensor's encoding follows from its own type and its scales.

| Encoding | Codes                        | Scales                                                |
|----------|------------------------------|-------------------------------------------------------|
| FP8      | FP8 [N, K]                   | floats: one, one per row, or one per tile             |
| MXFP8    | FP8 [N, K]                   | E8M0 [N, K/32]                                        |
| MXFP4    | U8 [N, K/2], even index low  | E8M0 [N, K/32]                                        |
| NVFP4    | the same                     | E4M3 [N, K/16], and a factor or divisor for the whole |
"""

import json
import math
import re
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.lazy_array import LazyArray, flat_values, pieces
from blockscale.files.safetensors.reader import DTYPES
from blockscale.words import some_of

Tile = tuple[int, int]  # the rows and columns that share a scale

PLAIN_FLOATS = tuple(DTYPES[label] for label in ("BF16", "F16", "F32", "F64"))
FP8 = tuple(dtype for label, dtype in DTYPES.items() if label.startswith(("F8_E4", "F8_E5")))
E8M0 = (DTYPES["F8_E8M0"], DTYPES["U8"])
ACTIVATION_SCALE = re.compile(r"[._](input|input_global|output|activation|q|k|v|prob)_(scale|zero_point)$")
FOREIGN_TENSOR = re.compile(r"\.(qweight|qzeros|g_idx|absmax|SCB|quant_state\..*|weight_shape)$")
FOREIGN_METHODS = ("gptq", "awq", "bitsandbytes", "hqq", "aqlm", "exl2", "exl3", "bitnet", "auto-round")
REMEDY = (
    "only FP8, MXFP8, MXFP4 and NVFP4 checkpoints can be decoded, so start from the original BF16 checkpoint"
)


@cache
def _byte_values(dtype: np.dtype) -> np.ndarray:
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)


@cache
def _nibble_values() -> np.ndarray:
    """Both E2M1 values of each byte as one item, so that a single look-up decodes the pair."""
    levels = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    return np.stack([np.tile(levels, 16), np.repeat(levels, 16)], axis=1).view(np.uint64).ravel()


def _to_float32(stored: np.ndarray) -> np.ndarray:
    if stored.dtype in PLAIN_FLOATS:
        return stored.astype(np.float32)
    return _byte_values(E8M0[0] if stored.dtype in E8M0 else stored.dtype).take(stored.view(np.uint8))


class Dequantized(LazyArray):
    """A matrix, or a stack of them, as float32: code × (scale × factor / divisor)."""

    def __init__(
        self,
        codes: LazyArray,
        scales: LazyArray,
        tile: Tile,
        encoding: str,
        factor: LazyArray | None = None,
        divisor: LazyArray | None = None,
    ) -> None:
        self.packed = codes.dtype not in FP8
        shape = (*codes.shape[:-1], codes.columns * (2 if self.packed else 1))
        super().__init__(shape, np.dtype(np.float32), encoding)
        self.codes, self.scales, self.tile = codes, scales, tile
        self.factor, self.divisor = factor, divisor

    def read(self, start: int, stop: int) -> np.ndarray:
        codes = self.codes.read(start, stop)
        out = (
            _nibble_values().take(codes.view(np.uint8)).view(np.float32)
            if self.packed
            else _to_float32(codes)
        )
        height, (tile_rows, tile_columns) = self.shape[-2], self.tile
        with np.errstate(all="ignore"):
            for matrix, first, end in pieces(start, stop, height):
                bands = np.arange(first, end) // tile_rows
                scales = self._scales(matrix, int(bands[0]), int(bands[-1]) + 1)
                scales = scales.repeat(tile_columns, axis=1)[:, : self.columns]
                offset = matrix * height - start
                out[offset + first : offset + end] *= scales if tile_rows == 1 else scales[bands - bands[0]]
        return out

    def _scales(self, matrix: int, first: int, end: int) -> np.ndarray:
        """Rows first..end of one matrix's grid of scales, whatever shape the file gives the grid."""
        grid_rows, grid_columns = _grid(self.shape, self.tile)
        begin, stop = ((matrix * grid_rows + row) * grid_columns for row in (first, end))
        scales = _flat_values(self.scales, begin, stop).reshape(-1, grid_columns)
        if self.factor is not None:
            scales *= _flat_values(self.factor, matrix, matrix + 1)
        if self.divisor is not None:
            scales /= _flat_values(self.divisor, matrix, matrix + 1)
        return scales


def _flat_values(array: LazyArray, begin: int, stop: int) -> np.ndarray:
    """Values begin..stop in storage order. A lone value stands for all."""
    if math.prod(array.shape) == 1:
        begin, stop = 0, 1
    return _to_float32(flat_values(array, begin, stop))


def _grid(shape: tuple[int, ...], tile: Tile) -> tuple[int, int]:
    return -(-shape[-2] // tile[0]), -(-shape[-1] // tile[1])


def refuse_foreign_method(source: str, quantization_config: dict[str, Any]) -> None:
    method = str(quantization_config.get("quant_method")).lower()
    if method in FOREIGN_METHODS:
        raise BlockscaleError(f"{source} is quantized with {method}; {REMEDY}")
    if any(weights.get("type") == "int" for weights in _declared_weights(quantization_config)):
        layout = str(quantization_config.get("format"))[:60]
        raise BlockscaleError(f"{source} is quantized to integers ({layout}); {REMEDY}")
    if "INT" in (algorithm := str(quantization_config.get("quant_algo"))[:60]) or "AWQ" in algorithm:
        raise BlockscaleError(f"{source} is quantized with {algorithm}; {REMEDY}")
    if _rotates_activations(quantization_config.get("transform_config")):
        raise BlockscaleError(
            f"{source}: its transform_config rotates activations at run time, which a GGUF cannot do; "
            "start from the original BF16 checkpoint"
        )


def _rotates_activations(transforms: Any) -> bool:
    """A transform whose location is a weight's input or output has been applied to that weight."""
    locations = re.findall(r'"location": "(\w+)"', json.dumps(transforms))
    return any(not location.startswith("weight_") for location in locations)


def refuse_foreign_tensors(source: str, names: Collection[str]) -> None:
    if foreign := next(filter(FOREIGN_TENSOR.search, names), None):
        raise BlockscaleError(
            f"{source}: {foreign} belongs to a GPTQ, AWQ, bitsandbytes or other integer layout; {REMEDY}"
        )
    if foreign := next((name for name in names if name.endswith(".biases")), None):
        raise BlockscaleError(f"{source}: {foreign} belongs to MLX's integer layout; {REMEDY}")
    if adapter := next((name for name in names if ".lora_" in name), None):
        raise BlockscaleError(
            f"{source}: {adapter} belongs to an adapter (LoRA); merge it, with peft's merge_and_unload"
        )


def dequantize(
    source: str, stored: dict[str, LazyArray], quantization_config: dict[str, Any]
) -> tuple[dict[str, LazyArray], list[str]]:
    """Merge each quantized weight with its scales, under the plain weight's name. Also gives notes."""
    refuse_foreign_tensors(source, stored)
    tiles = list(_declared_tiles(quantization_config))
    unclaimed = dict(stored)
    decoded = {}
    for name, codes in stored.items():
        if codes.dtype not in PLAIN_FLOATS and name.endswith(("weight", "weight_packed", "_proj")):
            decoded[name] = _decode(
                f"{source}: {name}", name.removesuffix("_packed"), codes, unclaimed, tiles
            )

    for name in decoded:
        unclaimed.pop(_scale_of_all_shards(name), None)

    activation_scales = [name for name in unclaimed if ACTIVATION_SCALE.search(name)]
    for name in activation_scales:
        del unclaimed[name]
    arrays = {name.removesuffix("_packed"): decoded.get(name, array) for name, array in unclaimed.items()}
    if not activation_scales:
        return arrays, []
    return arrays, [f"left out activation scales, which GGUF has no use for: {some_of(activation_scales, 1)}"]


def _scale_of_all_shards(weight: str) -> str:
    return re.sub(r"\.shard_\d+\.weight$", ".weight_scale", weight) if ".shard_" in weight else ""


def _decode(
    label: str, weight: str, codes: LazyArray, unclaimed: dict[str, LazyArray], tiles: list[Tile]
) -> LazyArray:
    def claim(*names: str) -> LazyArray | None:
        return next((unclaimed.pop(name) for name in names if name in unclaimed), None)

    module = weight.removesuffix(".weight")
    scales = claim(f"{weight}_scale_inv", f"{weight}_scale", f"{weight}_weight_scale", f"{module}.scale")
    scales = scales or unclaimed.get(_scale_of_all_shards(weight))
    factor = claim(f"{weight}_scale_2", f"{weight}_weight_scale_2")  # ModelOpt
    divisor = claim(f"{weight}_global_scale")  # compressed-tensors
    if codes.dtype not in (*FP8, DTYPES["U8"]) or len(codes.shape) < 2 or 0 in codes.shape:
        raise BlockscaleError(f"{label} holds {codes.dtype} values of shape {list(codes.shape)}; {REMEDY}")
    if scales is None:
        raise BlockscaleError(f"{label} is quantized, but its scales are missing; download it again")
    for whole in (factor, divisor):
        counts = (1, math.prod(codes.shape[:-2]))
        if whole is not None and (whole.dtype not in PLAIN_FLOATS or math.prod(whole.shape) not in counts):
            raise BlockscaleError(f"{label}: its tensor scale is not one number per matrix; {REMEDY}")

    tile: Tile | None = None
    if codes.dtype in FP8:
        tile = _fp8_tile(codes.shape, scales.shape, tiles)
        encoding = "MXFP8" if tile == (1, 32) and scales.dtype in E8M0 else "FP8"
    else:
        encoding, group = ("MXFP4", 32) if scales.dtype in E8M0 else ("NVFP4", 16)
        if scales.dtype.itemsize == 1 and scales.shape == (*codes.shape[:-1], 2 * codes.columns / group):
            tile = (1, group)
    if tile is None or scales.dtype not in (*PLAIN_FLOATS, *FP8, *E8M0):
        raise BlockscaleError(
            f"{label}: {scales.dtype} scales of shape {list(scales.shape)} do not fit "
            f"{codes.dtype} codes of shape {list(codes.shape)}; {REMEDY}"
        )
    if encoding == "NVFP4" and factor is None and divisor is None:
        raise BlockscaleError(f"{label} is NVFP4, but its tensor scale is missing; download it again")
    return Dequantized(codes, scales, tile, encoding, factor, divisor)


def _fp8_tile(shape: tuple[int, ...], scale_shape: tuple[int, ...], declared: list[Tile]) -> Tile | None:
    *stack, rows, columns = shape
    if math.prod(scale_shape) == 1 or list(scale_shape) == stack:
        return rows, columns
    if scale_shape == shape[:-1]:
        return 1, columns
    if len(scale_shape) == len(shape) + 2 and scale_shape[-3] == scale_shape[-1] == 1:
        scale_shape = (*scale_shape[:-3], scale_shape[-2])  # ModelOpt keeps the tile's own axes
    if len(scale_shape) != len(shape) or 0 in scale_shape:
        return None
    # The last tile may be partial, so the shapes alone do not give the size: 192 rows are 128 + 64.
    candidates = [*declared, (128, 128), (1, 32), (1, 128), (1, columns), (rows, columns)]
    if not declared and rows % scale_shape[-2] == columns % scale_shape[-1] == 0:
        candidates.append((rows // scale_shape[-2], columns // scale_shape[-1]))
    fitting = (tile for tile in candidates if (*stack, *_grid(shape, tile)) == scale_shape)
    return next(((min(height, rows), min(width, columns)) for height, width in fitting), None)


def _declared_weights(quantization_config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    groups = quantization_config.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        match group:
            case {"weights": dict(weights)}:
                yield weights


def _declared_tiles(quantization_config: dict[str, Any]) -> Iterator[Tile]:
    sizes = [quantization_config.get("weight_block_size")]
    for weights in _declared_weights(quantization_config):
        sizes += [weights.get("block_structure"), [1, weights.get("group_size")]]
    for size in sizes:
        match size:
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                yield rows, columns
