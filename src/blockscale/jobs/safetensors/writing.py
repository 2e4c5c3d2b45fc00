"""Fill the output folder: every slab through an executor, resumably, as for a GGUF."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.executor import Executor
from blockscale.files.lazy_array import LazyArray
from blockscale.files.safetensors.reader import DTYPES
from blockscale.files.staging.disk import write_at
from blockscale.files.staging.output import Record
from blockscale.files.staging.output_folder import StagedFolder
from blockscale.jobs.safetensors.layouts import Layout, Rounded
from blockscale.jobs.safetensors.planning import FolderPlan
from blockscale.models.convert.checkpoint import ConvertedTensor
from blockscale.planning.fingerprint import fingerprint
from blockscale.planning.job import Job
from blockscale.planning.plan import PlannedTensor
from blockscale.planning.reading import finite_peak
from blockscale.planning.tensor_scales import Scales
from blockscale.progress import Observer
from blockscale.writing.run import measure_scales
from blockscale.writing.slabs import slab_ranges

# A weight that is already rounded: its code, with its group's scale byte above that. In this form a
# matrix's rows and columns can be reordered as if they held floats.
CODED = np.dtype(np.uint16)


@dataclass(frozen=True)
class _Slab:
    array: LazyArray
    tensor: PlannedTensor
    layout: Layout
    start: int
    stop: int
    divisor: float
    targets: Sequence[tuple[Path, int]]  # the part and the offset of each of its entries


def write_folder(
    planned: FolderPlan,
    arrays: Mapping[str, LazyArray],
    inputs: Sequence[Path],
    executor: Executor,
    observer: Observer,
    divisors: Mapping[str, float] | None = None,
) -> dict[str, float]:
    """Gives each tensor's relative error. `divisors` are the inverse global scales of CODED matrices."""
    plan = planned.plan
    steps = [(t, start, stop) for t in plan.tensors if t.weights for _, start, stop in slab_ranges(t, False)]
    sizes = [(stop - start) * tensor.columns for tensor, start, stop in steps]
    files = [(str(shard.path.relative_to(planned.folder)), shard.size) for shard in plan.shards]
    with StagedFolder(planned.folder, files, fingerprint(Job(plan, {}, inputs))) as output:
        if divisors is None:
            divisors = _measure_divisors(planned, arrays, executor, observer)
        skipped = len(output.records)
        observer.started("Writing", sum(sizes[:skipped]), sum(sizes))
        targets = {n: [(output.parts[p.file], p.offset) for p in own] for n, own in planned.places.items()}
        slabs = (
            _Slab(arrays[t.name], t, planned.layout, start, stop, divisors.get(t.name, 1.0), targets[t.name])
            for t, start, stop in steps[skipped:]
        )
        with closing(executor.map(_write_slab, slabs)) as records:
            for step, record in enumerate(records, skipped):
                output.record(planned.places[steps[step][0].name][0].file, record)
                observer.advanced(sizes[step])
        output.publish([shard.header for shard in plan.shards])

    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for (tensor, _, _), record in zip(steps, output.records, strict=True):
        sums[tensor.name] += record
    return {t.name: math.sqrt(sums[t.name][0] / (sums[t.name][1] or 1)) for t in plan.tensors}


def _measure_divisors(
    planned: FolderPlan, arrays: Mapping[str, LazyArray], executor: Executor, observer: Observer
) -> dict[str, float]:
    if not planned.layout.has_global_scale:
        return {}
    # Measuring finds one scale for each tensor; a fused group takes the largest of its members'.
    tensors = tuple(replace(t, scale=t.name) for t in planned.plan.tensors if t.fused)
    sources = {t.name: ConvertedTensor(t.name, arrays[t.name]) for t in tensors}
    scales = measure_scales(Job(replace(planned.plan, tensors=tensors), sources, []), executor, observer)
    return {t.name: Scales(t.name, max(scales[n].peaks for n in t.fused)).values.item() for t in tensors}


def _write_slab(slab: _Slab) -> Record:
    tensor, layout = slab.tensor, slab.layout
    if tensor.format != layout.format:
        _write_rows(_kept_rows(slab), slab.start, *slab.targets[0])
        return 0.0, 0.0
    rounded = _rounded_rows(slab)
    _write_rows(layout.pack(rounded.codes), slab.start, *slab.targets[0])
    _write_rows(rounded.scales, slab.start, *slab.targets[1])
    if layout.has_global_scale and slab.start == 0:
        _write_rows(np.array([[1 / slab.divisor]], np.float32), 0, *slab.targets[2])
    return float(rounded.error), float(rounded.energy)


def _write_rows(rows: np.ndarray, start: int, part: Path, offset: int) -> None:
    data = np.ascontiguousarray(rows).view(np.uint8)
    write_at(part, data.data, offset + start * data.shape[1])


def _checked_rows(slab: _Slab) -> np.ndarray:
    source = ConvertedTensor(slab.tensor.name, slab.array)
    values = source.read(slab.start, slab.stop)
    finite_peak(source, values, slab.start)
    return values


def _kept_rows(slab: _Slab) -> np.ndarray:
    dtype = DTYPES[slab.tensor.format.label]
    values = _checked_rows(slab)
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore"):
        values = slab.array.read(slab.start, slab.stop).astype(dtype)
    if np.isinf(values).any():
        raise BlockscaleError(
            f"{slab.tensor.name} has come to overflow {dtype}; start from a BF16 checkpoint"
        )
    return values


def _rounded_rows(slab: _Slab) -> Rounded:
    if slab.array.dtype != CODED:
        return slab.layout.round(_checked_rows(slab), slab.divisor)
    coded = slab.array.read(slab.start, slab.stop)
    return Rounded(coded.astype(np.uint8), (coded[:, :: slab.layout.group_size] >> 8).astype(np.uint8))
