"""What a GGUF holds, and whether its rows are valid."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from blockscale.files.model import LazyTensor
from blockscale.formats import FORK_FORMATS, FORMATS, Format
from blockscale.formats.foreign import decode_foreign
from blockscale.progress import Observer

_SLAB_VALUES = 2**18
_INTEGER_TYPES = ("i8", "i16", "i32", "i64")


@dataclass(frozen=True)
class Tally:
    tensors: int
    weights: int
    nbytes: int

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.weights if self.weights else 0.0


def tally(tensors: Iterable[LazyTensor]) -> Tally:
    tensors = list(tensors)
    return Tally(len(tensors), sum(t.weights for t in tensors), sum(t.nbytes for t in tensors))


def tally_by_type(tensors: Iterable[LazyTensor]) -> dict[Format, Tally]:
    """The type with the most weights first."""
    groups: dict[Format, list[LazyTensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.format, []).append(tensor)
    tallies = {fmt: tally(group) for fmt, group in groups.items()}
    return dict(sorted(tallies.items(), key=lambda item: -item[1].weights))


@dataclass(frozen=True)
class Fault:
    tensor: str
    row: int  # the first invalid one, counted from 0 over all leading axes
    rows: int  # how many are invalid
    cause: str


def row_ranges(columns: int, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Slabs small enough that NumPy's temporaries for one stay in the cache."""
    step = max(_SLAB_VALUES // columns, 1)
    return ((row, min(row + step, stop)) for row in range(start, stop, step))


def check_tensors(tensors: Sequence[LazyTensor], observer: Observer) -> list[Fault]:
    """Validate every row as llama.cpp does."""
    observer.started("Checking", 0, tally(tensors).weights)
    faults = []
    for tensor in tensors:
        first, count = None, 0
        for start, stop in row_ranges(tensor.columns, 0, tensor.rows):
            rows = invalid_rows(tensor.read(start, stop), tensor.format)
            if first is None and len(rows):
                first = start + int(rows[0])
            count += len(rows)
            observer.advanced((stop - start) * tensor.columns)
        if first is not None:
            faults.append(Fault(tensor.name, first, count, fault_cause(tensor.format)))
    return faults


def invalid_rows(data: np.ndarray, fmt: Format) -> np.ndarray:
    """Their indices."""
    if fmt.name in FORMATS or fmt in FORK_FORMATS:
        invalid = fmt.invalid_blocks(data)
    elif fmt.name in _INTEGER_TYPES:
        invalid = np.zeros(len(data), bool)
    elif fmt.name == "f64":
        invalid = ~np.isfinite(data.view(np.float64))
    else:
        # We do not know where these types keep their scales, but a bad one spoils its values.
        invalid = ~np.isfinite(decode_foreign(data, fmt))
    return np.flatnonzero(invalid.reshape(len(data), -1).any(axis=1))


def fault_cause(fmt: Format) -> str:
    return "a NaN or Inf" if fmt.block_size == 1 else f"an invalid {fmt.label} scale"
