"""Which tensors are quantized, which share a global scale, and where each goes in the output folder."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from blockscale.errors import BlockscaleError
from blockscale.files.checkpoint_text import read_bytes, read_json, some_of
from blockscale.files.safetensors.checkpoint import CONFIG, INDEX, PROCESSOR_FILES, SIDE_FILES
from blockscale.files.safetensors.reader import DTYPES
from blockscale.files.safetensors.writer import Entry, File, Place, json_file, lay_out
from blockscale.formats import Format
from blockscale.jobs.safetensors.layouts import NO_GGML_ID, Layout
from blockscale.jobs.safetensors.source import USE_GGUF, Source
from blockscale.models.convert.mapping import Rule, unwrapped
from blockscale.models.convert.steps import Regroup
from blockscale.planning.plan import Plan, PlannedTensor, Shard

_SHARD_BYTES = 5 * 10**9
# The matrices that are quantized. vLLM joins those of a group into one, with a single global scale.
_GROUPS = (
    ("attn_q", "attn_k", "attn_v"),
    ("attn_qkv", "attn_gate"),
    ("ffn_gate", "ffn_up"),
    ("ffn_gate_shexp", "ffn_up_shexp"),
    ("ffn_down_shexp",),
    ("attn_output",),
    ("ssm_out",),
    ("ffn_down",),
)
_FUSED = {kind: group for group in _GROUPS for kind in group}
_LABELS = {dtype: label for label, dtype in DTYPES.items()}


@dataclass(frozen=True)
class FolderPlan:
    folder: Path
    layout: Layout
    plan: Plan  # its shards are all the folder's files
    places: dict[str, list[Place]]  # of each tensor; for a quantized one, of the layout's entries


def plan_folder(
    source: Source, layout: Layout, folder: Path, limit: int | None, calibrated: bool
) -> FolderPlan:
    tensors = _choose(source, layout, calibrated)
    if all(tensor.format != layout.format for tensor in tensors):
        raise BlockscaleError(
            f"{source.folder} has no matrix whose rows split into {layout.format.label} blocks of "
            f"{layout.format.block_size}; choose another type, or write a GGUF"
        )
    entries = {
        t.name: layout.entries(t.name, *t.shape)
        if t.format == layout.format
        else [Entry(t.name, t.format.label, t.shape)]
        for t in tensors
    }
    files, places = lay_out(list(entries.values()), limit or _SHARD_BYTES)
    oversized = [file.name for file in files if limit and file.size > limit and file.name != INDEX]
    warnings = [f"one tensor is alone over --split-max-size in {some_of(oversized)}"] if oversized else []
    files += [_config(source, layout, tensors), *_side_files(source.folder)]
    shards = tuple(Shard(folder / file.name, file.header, file.size) for file in files)
    plan = Plan(tuple(tensors), shards, tuple(_notes(source, layout)), tuple(warnings))
    return FolderPlan(folder, layout, plan, {n: [places[e.name] for e in own] for n, own in entries.items()})


def _choose(source: Source, layout: Layout, calibrated: bool) -> list[PlannedTensor]:
    stored_as = {rule.name: name for name, rule in source.rules.items()}
    usual = source.arrays[stored_as["token_embd.weight"]].dtype
    tensors = []
    for name, array in source.arrays.items():
        dtype = usual if array.quantized_as else array.dtype
        own = Format(_LABELS[dtype].lower(), NO_GGML_ID, 1, (("bytes", "uint8", dtype.itemsize),))
        tensor = PlannedTensor(name, array.shape, own, own, "never quantized")
        rule = source.rules.get(name)
        match = rule and re.fullmatch(r"(blk\.\d+)\.(\w+)\.weight", rule.name)
        if name in source.experts:
            _check_expert(source, name, layout)
            tensor = replace(tensor, format=layout.format, reason="expert", search=True)
        elif rule and match and match[2] in _FUSED:
            if array.columns % layout.format.block_size:
                tensor = replace(tensor, reason="Linear", wanted=layout.format)
            elif calibrated and _breaks_groups(rule, layout):
                tensor = replace(tensor, reason="heads smaller than a block", wanted=layout.format)
            else:
                group = tuple(stored_as[f"{match[1]}.{kind}.weight"] for kind in _FUSED[match[2]])
                tensor = replace(tensor, format=layout.format, reason="Linear", search=True, fused=group)
        tensors.append(tensor)
    return tensors


def _check_expert(source: Source, name: str, layout: Layout) -> None:
    """transformers has a loader of its own for experts, which expects all of them packed."""
    if layout.bits != 4:
        raise BlockscaleError(
            f"{source.folder} is a mixture of experts, whose {layout.format.label} scales transformers "
            "misreads; use -t MXFP4 or NVFP4"
        )
    if (columns := source.arrays[name].columns) % layout.format.block_size:
        raise BlockscaleError(
            f"{source.folder}: the rows of {name} ({columns}) do not split into {layout.format.label} blocks "
            f"of {layout.format.block_size}; choose another type, or {USE_GGUF}"
        )


def _breaks_groups(rule: Rule, layout: Layout) -> bool:
    """Calibration rounds columns in GGUF's order, and only whole groups can be moved back."""
    return any(
        isinstance(step, Regroup) and step.axis == 1 and step.width % layout.group_size for step in rule.steps
    )


def _config(source: Source, layout: Layout, tensors: list[PlannedTensor]) -> File:
    """Loaders rename a module's wrappers, so the modules to ignore are patterns that allow any."""
    ignore = {"lm_head", r"re:.*\.lm_head$"}
    for tensor in tensors:
        module = unwrapped(tensor.name).removesuffix(".weight")
        if not module.startswith(("layers.", "embed_tokens", "norm", "lm_head")):
            ignore.add(rf"re:(.*\.)?{re.escape(module.partition('.')[0])}(\..*)?$")
        elif module.startswith("layers.") and len(tensor.shape) == 2 and tensor.format != layout.format:
            ignore.add(rf"re:(.*\.)?{re.escape(module)}$")
    config = read_json(source.folder / CONFIG)
    for section in (config, config.get("text_config") or {}):
        for key in ("auto_map", "quantization_config"):  # auto_map names code, which is not copied
            section.pop(key, None)
    return json_file(CONFIG, config | {"quantization_config": layout.config(sorted(ignore))})


def _side_files(folder: Path) -> list[File]:
    patterns = [pattern for pattern in SIDE_FILES if pattern not in (CONFIG, INDEX)]
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern)})
    return [File.holding(path.relative_to(folder).as_posix(), read_bytes(path)) for path in paths]


def _notes(source: Source, layout: Layout) -> list[str]:
    notes = list(source.notes)
    if source.experts and layout.has_global_scale:
        notes.append("the experts' global scale is 1, since transformers would ignore any other")
    if kinds := sorted({array.quantized_as for array in source.arrays.values() if array.quantized_as}):
        notes.append(
            f"the checkpoint is already quantized ({', '.join(kinds)}); its original would do better"
        )
    has_processor = any((source.folder / name).exists() for name in PROCESSOR_FILES)
    if "vision_config" in read_json(source.folder / CONFIG) and not has_processor:
        notes.append(f"to take images, the output needs a copy of the model's {PROCESSOR_FILES[0]}")
    return notes
