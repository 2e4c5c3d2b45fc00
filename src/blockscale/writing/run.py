"""Carry a job out: every slab through an executor, into output that appears only when complete."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from blockscale.executor import Executor, Threads
from blockscale.files.staging.output import Record, StagedOutput, work_folder
from blockscale.planning.fingerprint import fingerprint
from blockscale.planning.job import Job, Tensors
from blockscale.planning.plan import PlannedTensor
from blockscale.planning.reading import slab_ranges
from blockscale.planning.result import Result, summarize
from blockscale.planning.tensor_scales import measure_scales
from blockscale.progress import Observer
from blockscale.writing.slabs import OutputSlab, write_slab


@contextmanager
def opened_executor(
    ray: str | None, threads: int, folder: Path | None, observer: Observer
) -> Iterator[Executor]:
    """Threads, or the Ray cluster at an address. Its work will write into `folder`."""
    if ray is None:
        yield Threads(threads)
        return
    from blockscale.writing.ray.connection import connected

    with connected(ray, threads):
        from blockscale.writing.ray.tasks import RayTasks

        yield RayTasks(folder, observer)


def run_job(
    job: Job, executor: Executor, observer: Observer, *, force: bool, dry_run: bool = False
) -> Result:
    if not dry_run:
        job.check_output(force)
        if job.plan.folder:
            observer.working_in(work_folder(job.plan.folder))
    observer.planned(job.plan)
    return summarize(job.plan, None if dry_run else write(job, executor, observer, force=force))


def write(job: Job, executor: Executor, observer: Observer, *, force: bool) -> dict[str, float]:
    """Gives each tensor's relative error."""
    plan, files = job.plan, [(shard.path, shard.size) for shard in job.plan.shards]
    with StagedOutput(files, fingerprint(job), force=force, folder=plan.folder) as output:
        unfitted = (tensor for tensor in plan.tensors if tensor.name not in job.fitted)
        sources = {**job.sources, **measure_scales(unfitted, job.sources, executor, observer), **job.fitted}
        skipped = len(output.records)
        done = sum(rows.weights for rows in islice(_row_runs(job), skipped))
        observer.started("Writing", done, sum(tensor.weights for tensor in plan.tensors))
        slabs = (_slab(job, rows, sources, output.parts) for rows in islice(_row_runs(job), skipped, None))
        with closing(executor.map(write_slab, slabs)) as records:
            for rows, record in zip(islice(_row_runs(job), skipped, None), records, strict=True):
                output.record(rows.tensor.shard, record)
                observer.advanced(rows.weights)
        output.publish([shard.header for shard in plan.shards])
    return _relative_errors(job, output.records) | dict(job.fitted_errors)


@dataclass(frozen=True)
class _RowRun:
    tensor: PlannedTensor
    matrix: int
    start: int
    stop: int

    @property
    def weights(self) -> int:
        return (self.stop - self.start) * self.tensor.columns


def _row_runs(job: Job) -> Iterator[_RowRun]:
    """The same sequence in every run of a job, whatever the executor: the journal counts along it."""
    for tensor in job.plan.tensors:
        by_matrix = tensor.name not in job.fitted and bool(tensor.scale or tensor.name in job.importance)
        yield from (_RowRun(tensor, *rows) for rows in slab_ranges(tensor.shape, by_matrix))


def _slab(job: Job, rows: _RowRun, sources: Tensors, parts: Sequence[Path]) -> OutputSlab:
    tensor = rows.tensor
    vectors = job.importance.get(tensor.name)
    return OutputSlab(
        source=sources[tensor.name],
        is_fitted=tensor.name in job.fitted,
        tensor=tensor,
        start=rows.start,
        stop=rows.stop,
        importance=None if vectors is None else vectors[rows.matrix],
        divisor=sources[tensor.scale].read(0, 1).item(rows.matrix) if tensor.scale else 1.0,
        part=parts[tensor.shard],
    )


def _relative_errors(job: Job, records: Sequence[Record]) -> dict[str, float]:
    errors: defaultdict[str, float] = defaultdict(float)
    energies: defaultdict[str, float] = defaultdict(float)
    for rows, (error, energy) in zip(_row_runs(job), records, strict=True):
        errors[rows.tensor.name] += error
        energies[rows.tensor.name] += energy
    return {name: math.sqrt(errors[name] / energy) if energy else 0.0 for name, energy in energies.items()}
