"""A source's rows, read in slabs, with a check for damage."""

import math
from collections.abc import Iterator

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.model import LazyTensor, Shaped
from blockscale.formats import BlockFormat, FloatFormat
from blockscale.kernels.codec import as_float32, decode_rows, largest_magnitude
from blockscale.planning.inspect import fault_cause, invalid_rows

NO_GGML_ID = -1  # of a type that only safetensors has
_SLAB_VALUES = 1 << 22  # so that the Python around each, which holds the GIL, is a small part of its time
_ROW_MULTIPLE = 16  # the encoders work on this many rows at once


def slab_ranges(tensor: Shaped, by_matrix: bool) -> Iterator[tuple[int, int, int]]:
    """(matrix, start, stop) of each slab. Only `by_matrix` tells the experts apart."""
    if not tensor.weights:
        return
    step = max(_SLAB_VALUES // tensor.columns, 1)
    if step > _ROW_MULTIPLE:
        step -= step % _ROW_MULTIPLE
    matrices = tensor.matrices if by_matrix else 1
    rows = tensor.rows // matrices
    for matrix in range(matrices):
        end = (matrix + 1) * rows
        for start in range(matrix * rows, end, step):
            yield matrix, start, min(start + step, end)


def read_values(source: LazyTensor, start: int, stop: int) -> np.ndarray:
    """Rows as `encode_rows` takes them, which may yet hold a NaN or Inf."""
    data = source.read_for_kernels(start, stop)
    if isinstance(source.format, FloatFormat):
        return data
    if isinstance(source.format, BlockFormat):  # in the other types, a bad scale decodes as NaN or Inf
        _check_blocks(source, data, start)
    return decode_rows(data, source.format)


def finite_peak(source: LazyTensor, values: np.ndarray, start: int) -> float:
    """The largest magnitude. A NaN or Inf is an error."""
    peak = largest_magnitude(values)
    if not math.isfinite(peak):
        row = start + int(np.isfinite(as_float32(values)).all(axis=1).argmin())
        raise _damaged(source, f"a NaN or Inf in row {row}")
    return peak


def read_verbatim(source: LazyTensor, start: int, stop: int) -> np.ndarray:
    data = source.read_for_kernels(start, stop)
    if isinstance(source.format, FloatFormat):
        finite_peak(source, data, start)
    elif source.format.ggml_id != NO_GGML_ID:
        _check_blocks(source, data, start)
    return data


def _check_blocks(source: LazyTensor, data: np.ndarray, start: int) -> None:
    if len(rows := invalid_rows(data, source.format)):
        raise _damaged(source, f"{fault_cause(source.format)} in row {start + rows[0]}")


def _damaged(source: LazyTensor, flaw: str) -> BlockscaleError:
    return BlockscaleError(f"{source.name} has {flaw}; the source is damaged, so download or save it again")
