"""`encode` and `decode`: arrays to and from the bytes that GGUF stores."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from blockscale.arrays import Array, as_array, as_reals, same_kind
from blockscale.errors import BlockscaleError
from blockscale.formats import FLOAT_FORMATS, ROCM_FORMATS, BlockFormat, Format, format_named
from blockscale.kernels.codec import decode_rows, encode_rows
from blockscale.simd.threads import default_threads

_SMALLEST_SLAB, _LARGEST_SLAB = 2**17, 2**20  # values


def encode(x: Array, format: str, importance: Array | None = None, *, method: str = "reference") -> Array:
    """Encode [..., n] floats as [..., bytes per row] uint8, in GGUF's layout.

    `importance` holds n numbers that weight the columns' errors, as an imatrix entry does.
    `method="reference"` gives llama.cpp's own bytes. `method="search"` also searches the scales of
    mxfp4 and nvfp4, which llama.cpp does not; for the other types it changes nothing.
    """
    return same_kind(encode_array(as_floats(x), format_named(format), importance, method), x)


def decode(data: Array | bytes, format: str) -> Array:
    """Decode [..., bytes per row] uint8 as [..., n] float32."""
    fmt = format_named(format)
    stored = as_stored_bytes(data, fmt)
    columns = fmt.columns_in(stored.shape[-1])
    rows = stored.reshape(math.prod(stored.shape[:-1]), stored.shape[-1])
    values = np.empty((len(rows), columns), np.float32)
    _for_slabs(values, lambda slab: decode_rows(rows[slab], fmt, out=values[slab]))
    return same_kind(values.reshape(*stored.shape[:-1], columns), data)


def as_floats(x: Array) -> np.ndarray:
    values = as_reals(x, "x")
    if values.ndim == 0:
        raise BlockscaleError("x is a single number; pass an array whose last axis holds the rows")
    with np.errstate(over="ignore"):
        return (
            values if any(values.dtype == fmt.dtype for fmt in FLOAT_FORMATS) else values.astype(np.float32)
        )


def as_stored_bytes(data: Array | bytes, fmt: Format) -> np.ndarray:
    stored = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else as_array(data, "data")
    if stored.dtype != np.uint8:
        raise TypeError(f"data has dtype {stored.dtype}; pass the encoded bytes as uint8")
    if stored.ndim == 0 or stored.shape[-1] % fmt.block_bytes:
        raise BlockscaleError(
            f"data of shape {stored.shape} does not split into {fmt.name} blocks of {fmt.block_bytes} bytes; "
            "check the format, and that the last axis holds whole rows"
        )
    return stored


def encode_array(
    values: np.ndarray, fmt: Format, importance: Array | None, method: str, divisor: float = 1.0
) -> np.ndarray:
    if method not in ("reference", "search"):
        raise BlockscaleError(f"unknown method {method!r}; choose 'reference' or 'search'")
    search, columns = method == "search", values.shape[-1]
    weights = None if importance is None else _checked_importance(importance, fmt, columns, search)
    rows = values.reshape(math.prod(values.shape[:-1]), columns)
    data = np.empty((len(rows), fmt.row_bytes(columns)), np.uint8)
    takes_non_finite = fmt in ROCM_FORMATS or fmt in FLOAT_FORMATS

    def encode_slab(slab: slice) -> None:
        done = encode_rows(
            rows[slab], fmt, importance=weights, search=search, divisor=divisor, out=data[slab]
        )
        if takes_non_finite or math.isfinite(done.error + done.energy):
            return
        if not np.isfinite(rows[slab]).all():
            raise BlockscaleError(f"x holds NaN or Inf, which {fmt.name} cannot encode; replace them first")
        if fmt.invalid_blocks(done.data).any():
            raise BlockscaleError(
                f"x holds values too large for {fmt.name}'s fp16 scales; scale it down first"
            )

    _for_slabs(rows, encode_slab)
    return data.reshape(*values.shape[:-1], data.shape[1])


def _checked_importance(importance: Array, fmt: Format, columns: int, search: bool) -> np.ndarray:
    weights = as_reals(importance, "importance").astype(np.float32)
    if weights.shape != (columns,):
        raise BlockscaleError(
            f"importance has shape {weights.shape}; pass one number per column, ({columns},)"
        )
    if isinstance(fmt, BlockFormat) and fmt.has_search and not search:
        raise BlockscaleError(f"llama.cpp's {fmt.name} encoder takes no importance; add method='search'")
    if fmt not in ROCM_FORMATS and not (np.isfinite(weights) & (weights >= 0)).all():
        raise BlockscaleError(f"importance must be finite and not negative for {fmt.name}")
    return weights


def _for_slabs(matrix: np.ndarray, work: Callable[[slice], object]) -> None:
    if matrix.size == 0:
        return
    values = min(max(matrix.size // (4 * default_threads()), _SMALLEST_SLAB), _LARGEST_SLAB)
    height = 16 * max(1, values // (16 * matrix.shape[1]))  # whole vectors of rows
    slabs = [slice(row, row + height) for row in range(0, len(matrix), height)]
    threads = min(default_threads(), len(slabs))
    if threads == 1:
        list(map(work, slabs))
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, slabs))
