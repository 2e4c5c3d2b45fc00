"""The job of writing a folder. Calibration fits the model in its GGUF form, which is then undone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from blockscale.files.lazy_array import InMemory, LazyArray, Window
from blockscale.files.model import LazyTensor, Model
from blockscale.files.safetensors.reader import DTYPES
from blockscale.formats import F32
from blockscale.models.blocks import scale_name
from blockscale.models.conversion import ConvertedTensor
from blockscale.planning.job import Destination, Job, Tensors
from blockscale.planning.narrowed import Narrowed
from blockscale.planning.plan import PlannedTensor
from blockscale.planning.safetensors.plan import plan_folder
from blockscale.planning.safetensors.source import LinearCheckpoint
from blockscale.planning.safetensors.views import AsPlanned, Movable
from blockscale.planning.schemes import Scheme


class FolderPlanner:
    def __init__(
        self,
        source: LinearCheckpoint,
        scheme: Scheme,
        destination: Destination,
        calibrated: bool,
        tokenizer_pre: str | None,
    ) -> None:
        self.destination, self._source, self._tokenizer_pre = destination, source, tokenizer_pre
        self._plan = plan_folder(source, scheme, destination, calibrated)
        if calibrated:
            doubts = [
                *source.notes_on_running,
                *(w for w in self.model.warnings if w not in self._plan.warnings),
            ]
            added = (f"calibration runs the model as a GGUF, and there: {doubt}" for doubt in doubts)
            self._plan = replace(self._plan, warnings=(*self._plan.warnings, *added))

    @cached_property
    def model(self) -> Model:
        return self._source.convert(mtp="drop", tokenizer_pre=self._tokenizer_pre)

    def job(self) -> Job:
        arrays = self._source.modules
        sources = {
            t.name: ConvertedTensor(t.name, arrays[t.name]) if t.scheme else AsPlanned(t, arrays[t.name])
            for t in self._plan.tensors
        }
        return Job(self._plan, sources, self._source.files)

    def to_fit(self, job: Job) -> tuple[Sequence[PlannedTensor], Tensors]:
        rules = self._source.rules
        choices = {tensor.name: PlannedTensor.copy_of(tensor) for tensor in self.model.tensors}
        for chosen in (tensor for tensor in job.plan.tensors if tensor.scheme):
            name = rules[chosen.name].name
            choices[name] = replace(
                choices[name],
                format=chosen.format,
                search=chosen.search,
                scale=chosen.scale and scale_name(name),
                fused=tuple(rules[member].name for member in chosen.fused),
            )
        sources = {tensor.name: tensor for tensor in self.model.tensors}
        for kept in (tensor for tensor in job.plan.tensors if not tensor.scheme and tensor.name in rules):
            rule, dtype = rules[kept.name], DTYPES[kept.format.label]
            if rule.name in sources and sources[rule.name].format == F32 and dtype.itemsize < 4:
                sources[rule.name] = Narrowed(sources[rule.name], rule.steps, dtype)
        return list(choices.values()), sources

    def with_fitted(self, job: Job, tensors: Tensors, errors: Mapping[str, float]) -> Job:
        fitted: dict[str, LazyTensor] = {}
        own_errors = {}
        for planned in job.plan.tensors:
            rule = self._source.rules.get(planned.name)
            if rule is None or rule.name not in tensors:
                continue
            array: LazyArray = Movable(tensors[rule.name], planned.scheme)
            if planned.name in self._source.experts:
                array = Window(array, rule.shape, self._source.experts[planned.name] * rule.shape[0])
            array = rule.to_checkpoint(array)[rule.source]
            fitted[planned.name] = AsPlanned(planned, array)
            own_errors[planned.name] = errors[rule.name]
            if planned.scale:
                scales = tensors[scale_name(rule.name)].read(0, 1)
                own = scales[0, [self._source.experts.get(planned.name, 0)]]
                fitted[planned.scale] = ConvertedTensor(planned.scale, InMemory(own))
        return replace(job, fitted=fitted, fitted_errors=own_errors)
