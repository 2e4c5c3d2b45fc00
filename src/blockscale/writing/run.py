"""Carry a job out: every slab through an executor, into output that appears only when complete."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import tee
from pathlib import Path

import numpy as np

from blockscale.executor import Executor, Threads
from blockscale.files.staging.output import StagedOutput, work_folder
from blockscale.planning.fingerprint import fingerprint
from blockscale.planning.job import Job, Tensors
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
    plan, done = job.plan, 0
    sums: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))  # of squared errors and weights
    with StagedOutput(plan.shards, fingerprint(job), force=force, folder=plan.folder) as output:
        unfitted = (tensor for tensor in plan.tensors if tensor.name not in job.fitted)
        scales = measure_scales(unfitted, job.sources, executor, observer)
        slabs = _slabs(job, {**job.sources, **scales, **job.fitted}, output.parts)
        for record in output.records:  # an interrupted run's
            slab = next(slabs)
            sums[slab.tensor.name] += record
            done += slab.weights
        observer.started("Writing", done, sum(tensor.weights for tensor in plan.tensors))
        waiting, written = tee(slabs)
        with closing(executor.map(write_slab, waiting)) as records:
            for record, slab in zip(records, written, strict=True):
                output.record(slab.tensor.shard, record)
                sums[slab.tensor.name] += record
                observer.advanced(slab.weights)
        output.publish()
    errors = {name: math.sqrt(error / energy) for name, (error, energy) in sums.items() if energy}
    return {**errors, **job.fitted_errors}


def _slabs(job: Job, sources: Tensors, parts: Sequence[Path]) -> Iterator[OutputSlab]:
    """The same sequence in every run of a job, whatever the executor: the journal counts along it."""
    for tensor in job.plan.tensors:
        is_fitted, vectors = tensor.name in job.fitted, job.importance.get(tensor.name)
        divisors = sources[tensor.scale].read(0, 1) if tensor.scale else None
        by_matrix = not is_fitted and (divisors is not None or vectors is not None)
        for matrix, start, stop in slab_ranges(tensor, by_matrix):
            yield OutputSlab(
                source=sources[tensor.name],
                is_fitted=is_fitted,
                tensor=tensor,
                start=start,
                stop=stop,
                importance=None if vectors is None else vectors[matrix],
                divisor=1.0 if divisors is None else divisors.item(matrix),
                part=parts[tensor.shard],
            )
