"""Rewrite a GGUF for another runtime, leaving every weight as it is."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from blockscale.executor import Executor, Threads
from blockscale.files.gguf.cursor import changed_meanwhile, damaged
from blockscale.files.gguf.dialects import FILE_TYPE_KEY, ROCMFPX, dialect_named
from blockscale.files.gguf.reader import GgufModel, GgufTensor, read_gguf
from blockscale.files.model import LazyTensor, Metadata, Model
from blockscale.files.staging.destination import check_destination
from blockscale.formats import F16, ROCM_FORMATS, Format
from blockscale.formats.foreign import UndecodedRocmFormat, cannot_decode
from blockscale.formats.rocm import RocmFormat
from blockscale.jobs.export_repack import TARGETS, always_fits, repack
from blockscale.jobs.naming import output_file
from blockscale.planning.gguf.metadata import for_weight_only_fp4, guess_file_type, u32
from blockscale.planning.gguf.planner import copying_job
from blockscale.planning.inspect import fault_cause, invalid_rows, row_ranges, tally
from blockscale.planning.job import Destination
from blockscale.planning.plan import OutputPlan, PlannedTensor
from blockscale.planning.presets import PRESETS
from blockscale.planning.result import Result
from blockscale.progress import Observer
from blockscale.simd.threads import thread_count
from blockscale.words import format_size
from blockscale.writing.run import run_job

STOCK = "stock"
_PROBE_ROWS = 4
_NOTABLE_GROWTH, _NOTABLE_SHARE = 0.01, 0.05
_ROCM_FILE_TYPES = tuple(preset.file_type for preset in PRESETS.values() if preset.base in ROCM_FORMATS)


@dataclass(frozen=True)
class ExportResult(Result):
    source_size: int
    source_bits_per_weight: float


def export_model(
    source: Path,
    output: str | Path | None,
    to: str = STOCK,
    *,
    threads: int | None = None,
    dry_run: bool = False,
    force: bool = False,
    observer: Observer | None = None,
) -> ExportResult:
    """Write one file, with stock types only or with the ids of the dialect `to`."""
    dialect = ROCMFPX if to == STOCK else dialect_named(to)
    executor, observer = Threads(thread_count(threads)), observer or Observer()
    original = read_gguf(source)
    path = output_file(source, output, to)
    if not dry_run:
        check_destination(path, force=force, inputs=original.files)
    if original.dialect is None:
        original.notes.append(f"{source} has no ROCm tensors, so every tensor is copied as it is")
    model = _in_stock_types(original, executor, observer) if to == STOCK else original
    job = copying_job(model, Destination(path, dialect.name))
    if to == STOCK:
        job = replace(job, plan=_announcing_growth(job.plan, original))
    result = run_job(job, executor, observer, force=force, dry_run=dry_run)

    tensors = tuple(
        after
        if after.type == before.format.label
        else replace(after, source_type=before.format.label, reason="repacked")
        for before, after in zip(original.tensors, result.tensors, strict=True)
    )
    return ExportResult(
        **vars(replace(result, tensors=tensors)),
        source_size=original.size,
        source_bits_per_weight=tally(original.tensors).bits_per_weight,
    )


def _announcing_growth(plan: OutputPlan, original: GgufModel) -> OutputPlan:
    sizes = f"{format_size(original.size)} become {format_size(plan.size)}"
    route = (
        "for a stock file of the same size, start from the original model: "
        f"blockscale quantize MODEL --for stock --target-size {format_size(original.size).replace(' ', '')}"
    )
    pairs = zip(original.tensors, plan.tensors, strict=True)
    halves = sum(after.weights for before, after in pairs if after.format == F16 != before.format)
    if (share := halves / max(tally(original.tensors).weights, 1)) > _NOTABLE_SHARE:
        warning = f"{sizes}: only F16 holds {share:.0%} of the weights exactly; {route}"
        return replace(plan, warnings=(*plan.warnings, warning))
    if plan.size > (1 + _NOTABLE_GROWTH) * original.size:
        note = f"{sizes}, as stock types need more bits for the same values; {route}"
        return replace(plan, notes=(*plan.notes, note))
    return plan


class _Repacked(LazyTensor):
    """A ROCm tensor seen in a stock type."""

    def __init__(self, source: GgufTensor, source_format: RocmFormat, target: Format) -> None:
        super().__init__(source.name, source.shape, target)
        self._source = source
        self._source_format = source_format

    def holds_source(self, executor: Executor) -> bool:
        if self.columns % self.format.block_size:
            return False
        if always_fits(self._source_format, self.format):
            return True
        # Most types fail at once, which is cheaper to learn before every thread has begun a slab.
        if not self._holds((0, min(_PROBE_ROWS, self.rows))):
            return False
        with closing(executor.map(self._holds, row_ranges(self.columns, 0, self.rows))) as verdicts:
            return all(verdicts)

    def read(self, start: int, stop: int) -> np.ndarray:
        slabs = []
        for rows in row_ranges(self.columns, start, stop):
            if (slab := self._repack(*rows)) is None:  # `holds_source` saw other data
                raise changed_meanwhile(self._source.path)
            slabs.append(slab)
        return self.format.typed(np.concatenate(slabs))

    def _holds(self, rows: tuple[int, int]) -> bool:
        return self._repack(*rows) is not None

    def _repack(self, start: int, stop: int) -> np.ndarray | None:
        data = self._source.read(start, stop)
        if len(invalid := invalid_rows(data, self._source_format)):
            cause = fault_cause(self._source_format)
            raise damaged(self._source.path, f"{self.name} has {cause} in row {start + invalid[0]}")
        return repack(data, self._source_format, self.format)


def _in_stock_types(model: GgufModel, executor: Executor, observer: Observer) -> Model:
    observer.started("Choosing types", 0, tally(t for t in model.tensors if t.format in ROCM_FORMATS).weights)
    tensors: list[LazyTensor] = []
    for tensor in model.tensors:
        if isinstance(tensor.format, UndecodedRocmFormat):
            raise cannot_decode(tensor.format)
        if isinstance(tensor, GgufTensor) and isinstance(tensor.format, RocmFormat):
            candidates = [_Repacked(tensor, tensor.format, target) for target in TARGETS]
            tensor = next(candidate for candidate in candidates if candidate.holds_source(executor))
            observer.advanced(tensor.weights)
        tensors.append(tensor)
    repacked = (PlannedTensor.copy_of(tensor) for tensor in tensors if isinstance(tensor, _Repacked))
    metadata = for_weight_only_fp4(_with_stock_label(model.metadata, tensors), repacked)
    return replace(model, metadata=metadata, tensors=tensors)


def _with_stock_label(metadata: Metadata, tensors: list[LazyTensor]) -> Metadata:
    """general.file_type names the type that took most of the ROCm weights."""
    deciding: list[LazyTensor] = [tensor for tensor in tensors if isinstance(tensor, _Repacked)]
    label = metadata.get(FILE_TYPE_KEY)
    if not deciding and label and label.value in _ROCM_FILE_TYPES:  # every tensor had fallen back
        deciding = tensors
    if not deciding:
        return metadata
    return metadata | {FILE_TYPE_KEY: u32(guess_file_type(map(PlannedTensor.copy_of, deciding)))}
