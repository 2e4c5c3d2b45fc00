"""Tensors as a run without calibration would write them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from blockscale.executor import Executor
from blockscale.files.model import LazyTensor
from blockscale.formats import Format
from blockscale.kernels.codec import encode_rows
from blockscale.planning.job import Tensors
from blockscale.planning.plan import PlannedTensor
from blockscale.planning.reading import read_values
from blockscale.planning.tensor_scales import Scales, measure_scales
from blockscale.progress import Observer


class PlainlyRounded(LazyTensor):
    """Encoded as it is read."""

    def __init__(
        self, source: LazyTensor, format: Format, search: bool = False, scales: Scales | None = None
    ) -> None:
        super().__init__(source.name, source.shape, format)
        self._source, self._search, self._scales = source, search, scales

    def read(self, start: int, stop: int) -> np.ndarray:
        """Of one matrix."""
        divisor = float(self._scales.values[start * self.matrices // self.rows]) if self._scales else 1.0
        values = read_values(self._source, start, stop)
        return self.format.typed(encode_rows(values, self.format, search=self._search, divisor=divisor).data)


def plainly_rounded(choices: Sequence[PlannedTensor], sources: Tensors, executor: Executor) -> Tensors:
    """The sources with those that are chosen rounded, each matrix under a tensor scale of its own."""
    scales = measure_scales((replace(t, fused=()) for t in choices), sources, executor, Observer())
    rounded = {
        t.name: PlainlyRounded(sources[t.name], t.format, t.search, scales.get(t.scale or ""))
        for t in choices
        if not t.copied
    }
    return {**sources, **scales, **rounded}
