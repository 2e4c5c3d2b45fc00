"""Calibration for a folder: the model is fitted in its GGUF form, and the conversion is then undone."""

from dataclasses import replace

import numpy as np

from blockscale.calibration.options import Options
from blockscale.calibration.run import CalibratedRun
from blockscale.executor import Executor
from blockscale.files.lazy_array import LazyArray, Window
from blockscale.files.model import LazyTensor, Model
from blockscale.files.staging.output_folder import check_folder
from blockscale.jobs.safetensors.layouts import Layout
from blockscale.jobs.safetensors.planning import FolderPlan
from blockscale.jobs.safetensors.source import Source
from blockscale.jobs.safetensors.writing import CODED, write_folder
from blockscale.planning.job import Job
from blockscale.planning.plan import PlannedTensor, Shard
from blockscale.planning.recipe import Recipe
from blockscale.planning.result import Result, summarize
from blockscale.progress import Observer


class _Fitted(LazyArray):
    """A tensor that calibration has stored: CODED if it is rounded, or else as floats."""

    def __init__(self, tensor: LazyTensor, layout: Layout) -> None:
        super().__init__(tensor.shape, CODED if tensor.format == layout.format else np.dtype(np.float32))
        self.tensor, self.layout = tensor, layout

    def read(self, start: int, stop: int) -> np.ndarray:
        data = self.tensor.read(start, stop)
        if self.dtype != CODED:
            return data.astype(np.float32)
        codes, scales = self.layout.split(data)
        return codes | (scales.astype(CODED) << 8).repeat(self.layout.group_size, axis=1)


class CalibratedFolder(CalibratedRun):
    def __init__(
        self,
        source: Source,
        planned: FolderPlan,
        model: Model,
        options: Options,
        executor: Executor,
        threads: int,
        observer: Observer,
    ) -> None:
        """`model` is `source`, converted."""
        super().__init__(model, options, executor, threads, False, observer)
        self.source, self.planned = source, planned

    def calibrate(self, recipe: Recipe, dry_run: bool, command: str) -> Result:
        """The result names tensors as the checkpoint does."""
        plan, rules = self.planned.plan, self.source.rules
        result = self.run(recipe, lambda _: self._job(), self.planned.folder, dry_run, command)
        found = {tensor.name: tensor.error or 0.0 for tensor in result.tensors}
        errors = {t.name: found[rules[t.name].name] if t.name in rules else 0.0 for t in plan.tensors}
        renamed = summarize(plan, None if dry_run else errors)
        return replace(renamed, warnings=(*renamed.warnings, *self.warnings), calibration=result.calibration)

    def check_output(self, job: Job) -> None:
        check_folder(self.planned.folder)

    def write(self, job: Job) -> Result:
        originals = {tensor.name: tensor for tensor in self.model.tensors}
        arrays, divisors = dict(self.source.arrays), {}
        for name, rule in self.source.rules.items():
            if (tensor := job.sources[rule.name]) is not originals[rule.name]:
                fitted: LazyArray = _Fitted(tensor, self.planned.layout)
                if name in self.source.experts:
                    fitted = Window(fitted, rule.shape, self.source.experts[name] * rule.shape[0])
                arrays[name] = rule.to_checkpoint(fitted)[rule.source]
            if scale := job.sources.get(_scale_of(rule.name)):
                divisors[name] = scale.read(0, 1).item()
        write_folder(self.planned, arrays, job.inputs, self.executor, self.observer, divisors)
        return summarize(job.plan, dict.fromkeys((tensor.name for tensor in job.plan.tensors), 0.0))

    def _job(self) -> Job:
        """The folder's choices under GGUF's names."""
        plan, rules = self.planned.plan, self.source.rules
        tensors = {tensor.name: PlannedTensor.copy_of(tensor) for tensor in self.model.tensors}
        for chosen in (tensor for tensor in plan.tensors if tensor.format == self.planned.layout.format):
            name = rules[chosen.name].name
            tensors[name] = replace(
                tensors[name],
                format=chosen.format,
                search=True,
                scale=_scale_of(name) if self.planned.layout.has_global_scale and chosen.fused else None,
                fused=tuple(rules[member].name for member in chosen.fused),
            )
        whole = Shard(self.planned.folder, self.planned.layout.label.encode(), plan.size)
        sources = {tensor.name: tensor for tensor in self.model.tensors}
        return Job(replace(plan, tensors=tuple(tensors.values()), shards=(whole,)), sources, self.model.files)


def _scale_of(name: str) -> str:
    return f"{name.removesuffix('weight')}scale"
