"""Arrays that are read in slabs of rows, and views that rearrange them without reading anything."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from blockscale.files.model import Shaped

SLAB_VALUES = 1 << 20


class LazyArray(Shaped, ABC):
    """Any thread may read."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, quantized_as: str | None = None) -> None:
        self.shape = shape
        self.dtype = dtype
        self.quantized_as = quantized_as  # the encoding that the values are decoded from, if any

    @abstractmethod
    def read(self, start: int, stop: int) -> np.ndarray:
        """Rows start..stop as a C-contiguous [rows, columns] array."""

    def read_all(self) -> np.ndarray:
        return self.read(0, self.rows).reshape(self.shape)

    def empty(self, rows: int) -> np.ndarray:
        return np.empty((rows, self.columns), self.dtype)

    def join(self, slabs: Sequence[np.ndarray]) -> np.ndarray:
        if len(slabs) == 1:
            return np.ascontiguousarray(slabs[0], self.dtype)
        out = self.empty(sum(map(len, slabs)))
        return np.concatenate(slabs, out=out, casting="unsafe") if slabs else out


def pieces(start: int, stop: int, height: int) -> Iterator[tuple[int, int, int]]:
    """Cut rows start..stop of a stack of matrices into (matrix, first row in it, end row in it)."""
    while start < stop:
        matrix, first = divmod(start, height)
        end = min(height, first + stop - start)
        yield matrix, first, end
        start += end - first


class InMemory(LazyArray):
    def __init__(self, values: np.ndarray) -> None:
        super().__init__(values.shape, values.dtype)
        self.values = values.reshape(self.rows, self.columns)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.values[start:stop].copy()


class Mapped(LazyArray):
    """A function of each value, in float32."""

    def __init__(self, source: LazyArray, function: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__(source.shape, np.dtype(np.float32), source.quantized_as)
        self.source = source
        self.function = function

    def read(self, start: int, stop: int) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.function(self.source.read(start, stop).astype(np.float32))


class Reordered(LazyArray):
    """Entry i along the first axis of a matrix, or else along the last axis, is the source's order[i]."""

    def __init__(self, source: LazyArray, order: np.ndarray, axis: int) -> None:
        super().__init__(source.shape, source.dtype, source.quantized_as)
        self.source = source
        self.order = order
        self.by_rows = axis == 0 and len(source.shape) > 1

    def read(self, start: int, stop: int) -> np.ndarray:
        if not self.by_rows:
            return self.source.read(start, stop).take(self.order, axis=1)
        wanted = self.order[start:stop]
        places = np.argsort(wanted)
        out = self.empty(len(wanted))
        # One read for each run of neighbouring source rows.
        for run in np.split(places, np.flatnonzero(np.diff(wanted[places]) > 1) + 1):
            if len(run):
                out[run] = self.source.read(int(wanted[run[0]]), int(wanted[run[-1]]) + 1)
        return out


class Transposed(LazyArray):
    """Of a matrix. Each read passes over the whole source, a slab at a time."""

    def __init__(self, source: LazyArray) -> None:
        super().__init__(source.shape[::-1], source.dtype, source.quantized_as)
        self.source = source

    def read(self, start: int, stop: int) -> np.ndarray:
        out = self.empty(stop - start)
        step = max(1, SLAB_VALUES // self.source.columns)
        for first in range(0, self.source.rows, step):
            end = min(first + step, self.source.rows)
            out[:, first:end] = self.source.read(first, end)[:, start:stop].T
        return out


class Window(LazyArray):
    """The source's rows from `first` on, under another shape with rows of the same length."""

    def __init__(self, source: LazyArray, shape: tuple[int, ...], first: int = 0) -> None:
        super().__init__(shape, source.dtype, source.quantized_as)
        self.source = source
        self.first = first

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.source.read(self.first + start, self.first + stop)


class Stacked(LazyArray):
    """Matrices of one shape along a new first axis."""

    def __init__(self, parts: Sequence[LazyArray]) -> None:
        same_type = len({part.dtype for part in parts}) == 1
        super().__init__(
            (len(parts), *parts[0].shape),
            parts[0].dtype if same_type else np.dtype(np.float32),
            next((part.quantized_as for part in parts if part.quantized_as), None),
        )
        self.parts = parts

    def read(self, start: int, stop: int) -> np.ndarray:
        cuts = pieces(start, stop, self.parts[0].rows)
        return self.join([self.parts[matrix].read(first, end) for matrix, first, end in cuts])
