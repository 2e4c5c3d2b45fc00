"""Which tensors are quantized, which share a global scale, and where each goes in the output folder."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from blockscale.errors import BlockscaleError
from blockscale.files.checkpoint_text import read_bytes, read_json
from blockscale.files.safetensors.checkpoint import CONFIG, INDEX, PROCESSOR_FILES, SIDE_FILES
from blockscale.files.safetensors.reader import DTYPES
from blockscale.files.safetensors.writer import Entry, json_file, lay_out
from blockscale.files.staging.output import OutputFile
from blockscale.formats import Format
from blockscale.models.convert.mapping import Rule, unwrapped
from blockscale.models.convert.steps import Regroup
from blockscale.planning.job import Destination, requantizing_notes
from blockscale.planning.plan import Decider, OutputPlan, PlannedTensor
from blockscale.planning.reading import NO_GGML_ID
from blockscale.planning.safetensors.source import USE_GGUF, LinearCheckpoint
from blockscale.planning.schemes import Scheme
from blockscale.words import some_of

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
    ("ffn_gate_exps", "ffn_up_exps"),
    ("ffn_down_exps",),
)
_FUSED = {kind: group for group in _GROUPS for kind in group}
_LABELS = {dtype: label for label, dtype in DTYPES.items()}


def plan_folder(
    source: LinearCheckpoint, scheme: Scheme, destination: Destination, calibrated: bool
) -> OutputPlan:
    """Its shards are all the folder's files."""
    tensors, folder, limit = _choose(source, scheme, calibrated), destination.path, destination.split_max_size
    if not any(tensor.scheme for tensor in tensors):
        raise BlockscaleError(
            f"{source.folder} has no matrix whose rows split into {scheme.format.label} blocks of "
            f"{scheme.format.block_size}; choose another type, or write a GGUF"
        )
    entries = [
        scheme.entries(t.name, *t.shape) if t.scheme else [Entry(t.name, t.format.label, t.shape)]
        for t in tensors
    ]
    files, places = lay_out(folder, entries, limit or _SHARD_BYTES)
    placed = []
    for tensor, own in zip(tensors, entries, strict=True):
        (shard, offset), *others = (places[entry.name] for entry in own)
        placed.append(
            replace(tensor, shard=shard, offset=offset, scale_offsets=tuple(at for _, at in others))
        )
    oversized = [f.path.name for f in files if limit and f.size > limit and f.path.name != INDEX]
    warnings = [*source.warnings, *_about_experts(source, scheme)]
    if oversized:
        warnings.append(f"one tensor is alone over --split-max-size in {some_of(oversized)}")
    files.append(json_file(folder / CONFIG, _config(source, scheme, tensors)))
    for path in _side_files(source.folder):
        files.append(OutputFile.holding(folder / path.relative_to(source.folder), read_bytes(path)))
    runtimes = ("vLLM",) if source.experts and scheme.scales_experts else ("transformers", "vLLM")
    return OutputPlan(tuple(placed), tuple(files), tuple(_notes(source)), tuple(warnings), folder, runtimes)


def _choose(source: LinearCheckpoint, scheme: Scheme, calibrated: bool) -> list[PlannedTensor]:
    stored_as = {(rule.name, source.experts.get(name)): name for name, rule in source.rules.items()}
    usual = source.modules[stored_as["token_embd.weight", None]].dtype
    tensors = []
    for name, array in source.modules.items():
        dtype = usual if array.quantized_as else array.dtype
        own = Format(_LABELS[dtype].lower(), NO_GGML_ID, 1, (("bytes", "uint8", dtype.itemsize),))
        tensor = PlannedTensor(name, array.shape, own, own, str(Decider.NEVER_QUANTIZED))
        quantized = replace(tensor, format=scheme.format, decider=Decider.PRESET, search=True, scheme=scheme)
        rule = source.rules.get(name)
        match = rule and re.fullmatch(r"(blk\.\d+)\.(\w+)\.weight", rule.name)
        if (expert := source.experts.get(name)) is not None:
            _check_expert(source, name, scheme)
        if rule and match and match[2] in _FUSED:
            if array.columns % scheme.format.block_size:
                tensor = replace(tensor, reason="Linear", wanted=scheme.format)
            elif calibrated and _breaks_groups(rule, scheme):
                tensor = replace(tensor, reason="heads smaller than a block", wanted=scheme.format)
            else:
                group = tuple(stored_as[f"{match[1]}.{kind}.weight", expert] for kind in _FUSED[match[2]])
                is_scaled = scheme.has_global_scale if expert is None else scheme.scales_experts
                scale = f"{name}_global_scale" if is_scaled else None
                reason = "Linear" if expert is None else "expert"
                tensor = replace(quantized, reason=reason, scale=scale, fused=group)
        tensors.append(tensor)
    return tensors


def _check_expert(source: LinearCheckpoint, name: str, scheme: Scheme) -> None:
    """transformers has a loader of its own for experts, which expects all of them packed."""
    if scheme.bits != 4:
        raise BlockscaleError(
            f"{source.folder} is a mixture of experts, whose {scheme.format.label} scales transformers "
            "misreads; use -t MXFP4 or NVFP4"
        )
    if (columns := source.modules[name].columns) % scheme.format.block_size:
        raise BlockscaleError(
            f"{source.folder}: the rows of {name} ({columns}) do not split into {scheme.format.label} blocks "
            f"of {scheme.format.block_size}; choose another type, or {USE_GGUF}"
        )


def _breaks_groups(rule: Rule, scheme: Scheme) -> bool:
    """Calibration rounds columns in GGUF's order, and only whole groups can be moved back."""
    return any(
        isinstance(step, Regroup) and step.axis == 1 and step.width % scheme.group_size for step in rule.steps
    )


def _config(source: LinearCheckpoint, scheme: Scheme, tensors: list[PlannedTensor]) -> dict[str, Any]:
    """Loaders rename a module's wrappers, so the modules to ignore are patterns that allow any."""
    ignore = {"lm_head", r"re:.*\.lm_head$"}
    for tensor in tensors:
        module = unwrapped(tensor.name).removesuffix(".weight")
        if not module.startswith(("layers.", "embed_tokens", "norm", "lm_head")):
            ignore.add(rf"re:(.*\.)?{re.escape(module.partition('.')[0])}(\..*)?$")
        elif module.startswith("layers.") and len(tensor.shape) == 2 and not tensor.scheme:
            ignore.add(rf"re:(.*\.)?{re.escape(module)}$")
    config = read_json(source.folder / CONFIG)
    for section in (config, config.get("text_config") or {}):
        for key in ("auto_map", "transformers_weights", "quantization_config"):  # of the source's files
            section.pop(key, None)
    return config | {"quantization_config": scheme.config(sorted(ignore))}


def _side_files(folder: Path) -> list[Path]:
    patterns = [pattern for pattern in SIDE_FILES if pattern not in (CONFIG, INDEX)]
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def _about_experts(source: LinearCheckpoint, scheme: Scheme) -> list[str]:
    """No one folder suits both readers."""
    if not (source.experts and scheme.has_global_scale):
        return []
    if scheme.scales_experts:
        return [
            "transformers ignores the experts' global scales, and would load wrong weights without a word; "
            "for transformers, use -t NVFP4"
        ]
    return [
        "the experts' global scale is 1, since transformers ignores any other, so their block scales are "
        "coarse, and vLLM's Marlin kernel reads most as 0 in float16; for vLLM, use -t NVFP4_VLLM"
    ]


def _notes(source: LinearCheckpoint) -> list[str]:
    notes = [*source.notes, *requantizing_notes(source.modules.values())]
    has_processor = any((source.folder / name).exists() for name in PROCESSOR_FILES)
    if "vision_config" in read_json(source.folder / CONFIG) and not has_processor:
        notes.append(f"to take images, the output needs a copy of the model's {PROCESSOR_FILES[0]}")
    return notes
