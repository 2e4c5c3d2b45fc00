"""What calibration achieved: KL divergence from the source on text that it was not fitted to."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from blockscale.files.model import LazyTensor, Model
from blockscale.formats import FloatFormat, Format
from blockscale.kernels.codec import encode_rows
from blockscale.models.architecture import network_for
from blockscale.models.forward.weights import Weights
from blockscale.pipeline.calibration.divergence import divergences, final_states
from blockscale.pipeline.calibration.tensors import matrices_of
from blockscale.pipeline.executor import Executor
from blockscale.pipeline.job import Job
from blockscale.pipeline.observer import Observer
from blockscale.pipeline.result import Divergence
from blockscale.pipeline.run import measure_scales
from blockscale.pipeline.slabs import read_values
from blockscale.pipeline.tensor_scales import Scales


class PlainlyRounded(LazyTensor):
    """Encoded as it is read."""

    def __init__(
        self, source: LazyTensor, format: Format, search: bool = False, scales: Scales | None = None
    ) -> None:
        super().__init__(source.name, source.shape, format)
        self._source, self._search, self._scales = source, search, scales

    def read(self, start: int, stop: int) -> np.ndarray:
        """Of one matrix."""
        divisor = float(self._scales.values[start * matrices_of(self) // self.rows]) if self._scales else 1.0
        values = read_values(self._source, start, stop)
        data = encode_rows(values, self.format, search=self._search, divisor=divisor).data
        return data.view(self.format.dtype) if isinstance(self.format, FloatFormat) else data


def plainly_rounded(job: Job, executor: Executor) -> dict[str, LazyTensor]:
    """The job's tensors as a run without calibration would write them, encoded as they are read."""
    scales = measure_scales(job, executor, Observer())
    rounded = {
        t.name: PlainlyRounded(job.sources[t.name], t.format, t.search, scales.get(t.scale or ""))
        for t in job.plan.tensors
        if not t.copied
    }
    return {**job.sources, **scales, **rounded}


def compare(
    source: Model,
    variants: Sequence[Mapping[str, LazyTensor]],
    chunks: np.ndarray,
    threads: int,
    observer: Observer,
) -> list[Divergence | None]:
    """Over the second half of each chunk, as `blockscale eval` scores it."""
    observer.started("Checking", 0, len(variants) + 2)
    runs = []
    for model in (source, *(replace(source, tensors=list(tensors.values())) for tensors in variants)):
        network = network_for(model, Weights(model, threads))
        runs.append(
            (network, final_states(network, chunks)[:, chunks.shape[1] // 2 :].reshape(-1, network.width))
        )
        observer.advanced(1)
    found = divergences(*runs[0], runs[1:])
    observer.advanced(1)
    return [
        Divergence(float(own.mean()), float(own.std() / np.sqrt(max(len(own) - 1, 1))), len(own))
        if len(own) and np.isfinite(own).all()
        else None
        for own in found
    ]
