"""The checkpoint that is quantized, under its own names, with the rule of each language-model tensor."""

from pathlib import Path

from blockscale.errors import BlockscaleError
from blockscale.files.hub import resolve_source
from blockscale.files.safetensors.checkpoint import MODULES
from blockscale.models.architecture import architecture_for, known_architectures, model_types_of
from blockscale.models.conversion import CheckpointSource, check_checkpoint
from blockscale.models.convert.config import Config
from blockscale.models.convert.leftovers import account_for_leftovers
from blockscale.models.convert.mapping import CheckpointWeights, ExpertsRule, Rule, unwrapped
from blockscale.models.convert.steps import Transpose
from blockscale.models.convert.unread_keys import own_code_warnings

USE_GGUF = "leave out --container safetensors to write a GGUF"
_EXPERTS = ".experts."


class LinearCheckpoint(CheckpointSource):
    """One whose matrices transformers holds in Linear modules, which are all that it loads compressed."""

    def __init__(self, source: str | Path, revision: str | None) -> None:
        is_gguf = str(source).lower().endswith(".gguf") and not Path(source).is_dir()
        if is_gguf or not (folder := resolve_source(source, revision, check_config=_check_linear)).is_dir():
            raise BlockscaleError(
                f"--container safetensors needs a checkpoint's config and tokenizer, which {source} lacks; "
                "give the hub id or the folder of the original model"
            )
        super().__init__(folder, _check_linear)
        architecture = architecture_for(self.config)(self.config)
        needs_no_head = (folder / MODULES).exists() or "score.weight" in self.arrays
        architecture.is_tied |= needs_no_head
        rules, weights = list(architecture.rules()), self.weights_for(architecture)
        self.modules = dict(self.arrays)  # the arrays as loaders want them, with a matrix for each expert
        self.experts: dict[str, int] = {}  # the number of each of those matrices
        self.rules = {  # towers and an MTP head have none
            weights.stored_names[unwrapped(rule.source)]: rule
            for rule in rules
            if isinstance(rule, Rule) and rule.to_gguf(weights) is not None and rule.source in weights
        }
        for stack in rules:
            if isinstance(stack, ExpertsRule):
                self._add_experts(stack, weights)
        # Its notes are of tensors that a GGUF leaves out, and here all are kept.
        _, leftovers = account_for_leftovers(weights, self.config, has_mtp=False, has_blocks=True)
        self.warnings = [*self.warnings, *own_code_warnings(self.config), *leftovers]
        self.notes_on_running = architecture.notes

    def _add_experts(self, stack: ExpertsRule, weights: CheckpointWeights) -> None:
        matrices = stack.to_checkpoint(stack.to_gguf(weights))
        stored = weights.taken[-1]
        if len(self.arrays[stored].shape) == 3:
            self.modules.pop(stored, None)
        for number, (usual, matrix) in enumerate(matrices.items()):
            name = stored.partition(_EXPERTS)[0] + _EXPERTS + usual.partition(_EXPERTS)[2]
            self.modules.setdefault(name, matrix)
            self.rules[name], self.experts[name] = Rule(stack.name, usual, matrix.shape), number


def _check_linear(folder: Path) -> None:
    config = Config.read(folder)
    known = [architecture for architecture in known_architectures() if architecture.writes_safetensors]
    try:
        kind = architecture_for(config)
    except BlockscaleError:
        kind = None
    if kind not in known or not kind:
        raise BlockscaleError(
            f"{config.path}: the model_type {config.get('model_type')!r:.60} is none of "
            f"{model_types_of(known)}; quantize it with llm-compressor" + f", or {USE_GGUF}" * bool(kind)
        )
    check_checkpoint(folder)
    for rule in kind(config).block_rules(0):
        if isinstance(rule, Rule) and any(isinstance(step, Transpose) for step in rule.steps):
            raise BlockscaleError(
                f"{folder} has Conv1D layers, and compressed-tensors loads only Linear ones; {USE_GGUF}"
            )
