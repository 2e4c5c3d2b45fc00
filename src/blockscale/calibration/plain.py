"""Tensors as a run without calibration would write them."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from blockscale.calibration.tensors import too_large
from blockscale.executor import Threads
from blockscale.files.model import LazyTensor
from blockscale.formats import F32, Format
from blockscale.kernels.codec import encode_rows
from blockscale.planning.job import Tensors
from blockscale.planning.plan import PlannedTensor
from blockscale.planning.reading import finite_peak, read_values
from blockscale.planning.tensor_scales import measure_scales
from blockscale.progress import Observer


class _MeasuredWhenRead(LazyTensor):
    """A weight's tensor scales, so that measuring them is part of its sublayer's step."""

    def __init__(self, name: str, weight: PlannedTensor, sources: Tensors) -> None:
        super().__init__(name, (weight.matrices,), F32)
        self._weight, self._sources = weight, sources

    @cached_property
    def values(self) -> np.ndarray:
        return measure_scales([self._weight], self._sources, Threads(1), Observer())[self.name].values

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.values[None][start:stop]


class PlainlyRounded(LazyTensor):
    """Encoded as it is read."""

    def __init__(
        self,
        source: LazyTensor,
        format: Format,
        search: bool = False,
        scales: _MeasuredWhenRead | None = None,
    ) -> None:
        super().__init__(source.name, source.shape, format)
        self._source, self._search, self._scales = source, search, scales

    def read(self, start: int, stop: int) -> np.ndarray:
        """Of one matrix."""
        divisor = float(self._scales.values[start * self.matrices // self.rows]) if self._scales else 1.0
        values = read_values(self._source, start, stop)
        data, error, _ = encode_rows(values, self.format, search=self._search, divisor=divisor)
        if not math.isfinite(error):
            raise too_large(self._source, finite_peak(self._source, values, start))
        return self.format.typed(data)


def plainly_rounded(choices: Sequence[PlannedTensor], sources: Tensors) -> Tensors:
    """The sources, with those that are chosen rounded."""
    scales = {t.scale: _MeasuredWhenRead(t.scale, t, sources) for t in choices if t.scale}
    rounded = {
        t.name: PlainlyRounded(sources[t.name], t.format, t.search, scales.get(t.scale or ""))
        for t in choices
        if not t.copied
    }
    return {**sources, **scales, **rounded}
