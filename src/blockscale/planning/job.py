"""From a model and a recipe to a job: the plan, and the data that carrying it out needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.checkpoint_text import some_of
from blockscale.files.gguf.reader import GgufTensor
from blockscale.files.model import LazyTensor, Metadata, Model, Value
from blockscale.formats import NVFP4, Q2_0_ROCMFPX
from blockscale.planning.importance import Importance, Matched, match_importance
from blockscale.planning.layout import Group, place, split_by_size
from blockscale.planning.metadata import labels, with_edits
from blockscale.planning.plan import Plan, PlannedTensor
from blockscale.planning.recipe import Recipe
from blockscale.planning.roles import file_order
from blockscale.planning.routing import Traits, idle_overrides, route
from blockscale.planning.tensor_scales import plan_scales


@dataclass(frozen=True)
class Destination:
    path: Path
    ids: str = "rocmfpx"
    split_max_size: int | None = None
    keep_split: bool = False  # each tensor stays in its shard, and in its place there

    def __post_init__(self) -> None:
        if not self.path.name:
            raise BlockscaleError("the output has no file name; give one, such as model.gguf")


@dataclass(frozen=True)
class Job:
    plan: Plan
    sources: Mapping[str, LazyTensor]
    inputs: Sequence[Path]  # every file that the output depends on
    importance: Mapping[str, np.ndarray] = field(default_factory=dict)  # [matrices, columns]


def copying_job(model: Model, destination: Destination) -> Job:
    """Write the model as it is: the same metadata, and the same tensors in the same order."""
    tensors = [replace(PlannedTensor.copy_of(t), shard=_shard_of(t)) for t in model.tensors]
    plan = _place(tensors, model.metadata, destination, len(model.files))
    plan = replace(plan, notes=(*model.notes, *plan.notes))
    return Job(plan, {tensor.name: tensor for tensor in model.tensors}, model.files)


def quantizing_job(
    model: Model,
    recipe: Recipe,
    destination: Destination,
    importance: Importance | None = None,
    *,
    traits: Traits | None = None,
    first_edits: Sequence[tuple[str, Value]] = (),
    last_edits: Sequence[tuple[str, Value]] = (),
) -> Job:
    """The metadata edits come before and after the keys that describe the imatrix."""
    ordered = sorted(model.tensors, key=lambda tensor: file_order(tensor.name))
    has_imatrix = bool(importance and importance.entries)
    routed = {t.name: t for t in route(ordered, traits or Traits.of(model), recipe, has_imatrix)}
    tensors = [
        replace(routed[tensor.name], shard=_shard_of(tensor))
        for tensor in (model.tensors if destination.keep_split else ordered)
    ]
    rescaled = plan_scales(tensors, model, add_scales=recipe.search or recipe.preset.base == NVFP4)
    matched = match_importance(importance, tensors) if importance else Matched()

    edits = [
        *labels(model.metadata, recipe.preset, tensors).items(),
        *first_edits,
        *(importance.labels.items() if importance else ()),
        *last_edits,
    ]
    plan = _place(rescaled.tensors, with_edits(model.metadata, edits), destination, len(model.files))
    warnings = [*idle_overrides(tensors, recipe), *matched.warnings, *plan.warnings]
    if any(tensor.format == Q2_0_ROCMFPX for tensor in tensors):
        warnings.append(
            f"the id of {Q2_0_ROCMFPX.label}, {Q2_0_ROCMFPX.ggml_id}, means another type in some forks; "
            "check that yours reads it as the 2-bit one"
        )
    plan = replace(plan, notes=(*model.notes, *rescaled.notes), warnings=tuple(warnings))
    inputs = [*model.files, *([Path(importance.path)] if importance else [])]
    return Job(plan, rescaled.sources, inputs, matched.vectors)


def _shard_of(tensor: LazyTensor) -> int:
    return tensor.shard if isinstance(tensor, GgufTensor) else 0


def _place(tensors: Group, metadata: Metadata, destination: Destination, source_shards: int) -> Plan:
    limit = destination.split_max_size
    groups: Sequence[Group]
    if destination.keep_split:
        groups = [[t for t in tensors if t.shard == shard] for shard in range(source_shards)]
    else:
        groups = split_by_size(tensors, metadata, destination.ids, limit)
    plan = place(groups, metadata, destination.path, destination.ids, always_number=destination.keep_split)
    oversized = [shard.path.name for shard in plan.shards if limit and shard.size > limit]
    warning = f"one tensor, or the metadata, is alone over --split-max-size in {some_of(oversized)}"
    return replace(plan, warnings=(warning,)) if oversized else plan
