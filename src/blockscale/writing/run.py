"""Carry a job out: every slab through an executor, into output that appears only when complete."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from blockscale.executor import Executor, Threads
from blockscale.files.model import LazyTensor
from blockscale.files.staging.destination import check_destination
from blockscale.files.staging.output import Record, StagedOutput
from blockscale.planning.fingerprint import fingerprint
from blockscale.planning.job import Job
from blockscale.planning.plan import PlannedTensor
from blockscale.planning.reading import finite_peak, read_values
from blockscale.planning.result import Result, summarize
from blockscale.planning.tensor_scales import Scales
from blockscale.progress import Observer
from blockscale.simd.threads import thread_count
from blockscale.writing.slabs import Slab, slab_ranges, write_slab


def local_executor(threads: int | None) -> Executor:
    return Threads(thread_count(threads))


@contextmanager
def opened_executor(
    ray: str | None, threads: int | None, folder: Path | None, observer: Observer
) -> Iterator[Executor]:
    """Threads, or the Ray cluster at an address. Its work will write into `folder`."""
    if ray is None:
        yield local_executor(threads)
        return
    from blockscale.writing.ray.connection import connected

    with connected(ray, thread_count(threads)):
        from blockscale.writing.ray.tasks import RayTasks

        yield RayTasks(folder, observer)


def run_job(
    job: Job,
    executor: Executor,
    *,
    force: bool = False,
    dry_run: bool = False,
    observer: Observer | None = None,
    announce: bool = True,
) -> Result:
    plan, observer = job.plan, observer or Observer()
    if dry_run:
        observer.planned(plan)
        return summarize(plan, None)
    for shard in plan.shards:
        check_destination(shard.path, force=force, inputs=job.inputs)
    if announce:
        observer.planned(plan)

    files = [(shard.path, shard.size) for shard in plan.shards]
    with StagedOutput(files, fingerprint(job), force=force) as output:
        scales = measure_scales(job, executor, observer)
        skipped = len(output.records)
        done = sum(step.weights for step in islice(_steps(job), skipped))
        observer.started("Writing", done, sum(tensor.weights for tensor in plan.tensors))
        slabs = (_slab(job, step, scales, output.parts) for step in islice(_steps(job), skipped, None))
        with closing(executor.map(write_slab, slabs)) as records:
            for step, record in zip(islice(_steps(job), skipped, None), records, strict=True):
                output.record(step.tensor.shard, record)
                observer.advanced(step.weights)
        output.publish([shard.header for shard in plan.shards])
    return summarize(plan, _relative_errors(job, output.records))


@dataclass(frozen=True)
class _Step:
    tensor: PlannedTensor
    matrix: int
    start: int
    stop: int

    @property
    def weights(self) -> int:
        return (self.stop - self.start) * self.tensor.columns


def _steps(job: Job) -> Iterator[_Step]:
    """The same sequence in every run of a job, whatever the executor: the journal counts along it."""
    for tensor in job.plan.tensors:
        for rows in slab_ranges(tensor, by_matrix=tensor.scale is not None or tensor.name in job.importance):
            yield _Step(tensor, *rows)


def _slab(job: Job, step: _Step, scales: Mapping[str, Scales], parts: Sequence[Path]) -> Slab:
    tensor = step.tensor
    vectors = job.importance.get(tensor.name)
    return Slab(
        source=scales.get(tensor.name) or job.sources[tensor.name],
        tensor=tensor,
        start=step.start,
        stop=step.stop,
        importance=None if vectors is None else vectors[step.matrix],
        divisor=float(scales[tensor.scale].values[step.matrix]) if tensor.scale else 1.0,
        part=parts[tensor.shard],
    )


def measure_scales(job: Job, executor: Executor, observer: Observer) -> dict[str, Scales]:
    """A first pass, over the tensors that get a tensor scale."""
    scaled = {tensor.scale: tensor for tensor in job.plan.tensors if tensor.scale}
    if not scaled:
        return {}
    observer.started("Measuring", 0, sum(tensor.weights for tensor in scaled.values()))
    steps = [step for step in _steps(job) if step.tensor.scale]
    peaks = {tensor.name: np.zeros(tensor.matrices) for tensor in scaled.values()}
    reads = ((job.sources[step.tensor.name], step.start, step.stop) for step in steps)
    with closing(executor.map(_read_peak, reads)) as found:
        for step, peak in zip(steps, found, strict=True):
            by_matrix = peaks[step.tensor.name]
            by_matrix[step.matrix] = max(by_matrix[step.matrix], peak)
            observer.advanced(step.weights)
    return {name: Scales(name, peaks[tensor.name]) for name, tensor in scaled.items()}


def _read_peak(rows: tuple[LazyTensor, int, int]) -> float:
    source, start, stop = rows
    return finite_peak(source, read_values(source, start, stop), start)


def _relative_errors(job: Job, records: Sequence[Record]) -> dict[str, float]:
    errors: defaultdict[str, float] = defaultdict(float)
    energies: defaultdict[str, float] = defaultdict(float)
    for step, (error, energy) in zip(_steps(job), records, strict=True):
        errors[step.tensor.name] += error
        energies[step.tensor.name] += energy
    return {name: math.sqrt(errors[name] / energy) if energy else 0.0 for name, energy in energies.items()}
