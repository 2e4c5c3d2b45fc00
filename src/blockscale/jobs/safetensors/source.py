"""The checkpoint that is quantized, under its own names, with the rule of each language-model tensor."""

from dataclasses import dataclass
from pathlib import Path

from blockscale.errors import BlockscaleError
from blockscale.files.hub import resolve_source
from blockscale.files.lazy_array import LazyArray
from blockscale.files.safetensors.checkpoint import list_folder, open_checkpoint, require_checkpoint
from blockscale.files.safetensors.quantized import dequantize
from blockscale.models.architecture import Architecture, architecture_for, known_architectures
from blockscale.models.convert.checkpoint import check_config
from blockscale.models.convert.config import Config
from blockscale.models.convert.leftovers import account_for_leftovers
from blockscale.models.convert.mapping import ExpertsRule, Rule, Weights, unwrapped
from blockscale.models.convert.steps import Transpose

USE_GGUF = "leave out --container safetensors to write a GGUF"
_EXPERTS = ".experts."


@dataclass(frozen=True)
class Source:
    folder: Path
    arrays: dict[str, LazyArray]
    rules: dict[str, Rule]  # by the names in `arrays`; towers and an MTP head have none
    experts: dict[str, int]  # the number of each array that is one expert's matrix
    files: list[Path]
    notes: list[str]


def open_source(source: str | Path, revision: str | None) -> Source:
    is_gguf = str(source).lower().endswith(".gguf") and not Path(source).is_dir()
    if is_gguf or not (folder := resolve_source(source, revision, check_config=_architecture)).is_dir():
        raise BlockscaleError(
            f"--container safetensors needs a checkpoint's config and tokenizer, which {source} lacks; "
            "give the hub id or the folder of the original model"
        )
    require_checkpoint(str(folder), list_folder(folder))
    architecture, checkpoint = _architecture(folder), open_checkpoint(folder)
    declared = architecture.config.section("quantization_config").values
    arrays, _ = dequantize(str(folder), checkpoint.arrays, declared)
    weights = Weights(str(folder), arrays)
    rules = {
        weights.stored_names[unwrapped(rule.source)]: rule
        for rule in architecture.rules()
        if isinstance(rule, Rule) and rule.to_gguf(weights) is not None
    }
    arrays, experts = dict(arrays), {}
    for stack in architecture.rules():
        if isinstance(stack, ExpertsRule):
            matrices = stack.to_checkpoint(stack.to_gguf(weights))
            stored = weights.taken[-1]
            if len(weights.arrays[stored].shape) == 3:
                arrays.pop(stored, None)  # loaders want quantized experts a matrix each
            for number, (usual, matrix) in enumerate(matrices.items()):
                name = stored.partition(_EXPERTS)[0] + _EXPERTS + usual.partition(_EXPERTS)[2]
                arrays.setdefault(name, matrix)
                rules[name], experts[name] = Rule(stack.name, usual, matrix.shape), number
    account_for_leftovers(weights, has_mtp=False, has_blocks=True)  # for its refusals: here all are kept
    return Source(folder, arrays, rules, experts, checkpoint.files, checkpoint.notes)


def _architecture(folder: Path) -> Architecture:
    """Refuses what transformers would not load from these layouts, which hold Linear modules only."""
    config = Config.read(folder)
    try:
        kind = architecture_for(config)
    except BlockscaleError:
        known = ", ".join(architecture.name for architecture in known_architectures())
        raise BlockscaleError(
            f"{config.path}: the model_type {config.get('model_type')!r:.60} is none of {known}; "
            "quantize it with llm-compressor"
        ) from None
    check_config(folder)
    architecture = kind(config)
    for rule in architecture.block_rules(0):
        if isinstance(rule, Rule) and any(isinstance(step, Transpose) for step in rule.steps):
            raise BlockscaleError(
                f"{folder} has Conv1D layers, and compressed-tensors loads only Linear ones; {USE_GGUF}"
            )
    return architecture
