"""A GGUF in the keys and names that llama.cpp reads. Ollama's converter, above all, has its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from blockscale.files.model import Model, Value, ValueType
from blockscale.models.blocks import renamed
from blockscale.words import some_of

TOWER_PREFIXES = ("v.", "mm.", "a.")
_OTHER_NAMES = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.mrope_section": "rope.dimension_sections",
    "mrope_sections": "rope.dimension_sections",
}
_EPSILON = "attention.layer_norm_rms_epsilon"
_LONG_GEMMA_CONTEXT = 131072


class _Translation:
    """Keys are given without the architecture's prefix."""

    def __init__(self, model: Model, architecture: str) -> None:
        self.metadata, self.tensors, self.prefix = (
            dict(model.metadata),
            list(model.tensors),
            f"{architecture}.",
        )
        self.changed: list[str] = []
        self.assumed: list[str] = []

    def get(self, key: str) -> Any:
        entry = self.metadata.get(self.prefix + key)
        return entry.value if entry else None

    def numbers(self, key: str) -> list[int]:
        """Empty unless it is an array of whole numbers or flags."""
        entry = self.metadata.get(self.prefix + key)
        items = list(entry.value) if entry and entry.type is ValueType.ARRAY else []
        return items if all(isinstance(item, int) for item in items) else []

    def set(self, key: str, value: Value) -> None:
        if self.get(key) != value.value:
            self.metadata[self.prefix + key] = value
            self.changed.append(key)

    def assume(self, key: str, value: float | str) -> None:
        if self.get(key) is None:
            kind = ValueType.STRING if isinstance(value, str) else ValueType.FLOAT32
            self.metadata[self.prefix + key] = Value(kind, value)
            self.assumed.append(f"{key} = {value}")

    def rename_keys(self) -> None:
        """Where both names are there, llama.cpp's wins."""
        for theirs, ours in _OTHER_NAMES.items():
            if self.get(theirs) is not None and self.get(ours) in (None, self.get(theirs)):
                self.metadata[self.prefix + ours] = self.metadata.pop(self.prefix + theirs)
                self.changed.append(theirs)

    def has_tower(self) -> bool:
        return any(tensor.name.startswith(TOWER_PREFIXES) for tensor in self.tensors)


def translated(model: Model) -> Model:
    entry = model.metadata.get("general.architecture")
    translate = _TRANSLATORS.get(entry.value) if entry and entry.type is ValueType.STRING else None
    if not (entry and translate):
        return model
    file = _Translation(model, entry.value)
    translate(file)
    notes, warnings = list(model.notes), list(model.warnings)
    if file.changed:
        notes.append(
            f"put into the form that llama.cpp reads: {some_of(list(dict.fromkeys(file.changed)), 8)}"
        )
    if file.has_tower():
        notes.append("the file holds its vision tower: Ollama loads such a file, and llama.cpp does not")
    if file.assumed:
        warnings.append(
            f"{model.files[0]} lacks keys, as Ollama's files do; "
            f"those of Google's models are assumed: {', '.join(file.assumed)}"
        )
    return replace(model, metadata=file.metadata, tensors=file.tensors, notes=notes, warnings=warnings)


def period_of(cheap_layers: Sequence[object]) -> int | None:
    """n, if every n-th layer has full attention and no other does."""
    full = [not cheap for cheap in cheap_layers]
    period = full.index(True) + 1 if any(full) else len(full) + 1
    return period if full == [(layer + 1) % period == 0 for layer in range(len(full))] else None


def _gemma3(file: _Translation) -> None:
    file.rename_keys()
    own_keys = f"{file.prefix}mm.tokens_per_image", "tokenizer.ggml.add_padding_token"
    is_ollamas = file.changed or file.has_tower() or any(key in file.metadata for key in own_keys)
    if is_ollamas or (file.get(_EPSILON) is None and file.get("context_length") is not None):
        file.assume(_EPSILON, 1e-6)
        file.assume("rope.freq_base", 1e6)
        if file.get("context_length") == _LONG_GEMMA_CONTEXT and file.get("rope.scaling.type") is None:
            file.assume("rope.scaling.type", "linear")
            file.assume("rope.scaling.factor", 8.0)
        _cut_vocabulary(file)
    key = "attention.sliding_window_pattern"
    if (sliding := file.numbers(key)) and (period := period_of(sliding)):
        file.set(key, Value(ValueType.UINT32, period))


def _cut_vocabulary(file: _Translation) -> None:
    """To the embedding's rows. The tokens beyond them stand for images."""
    rows = next((tensor.rows for tensor in file.tensors if tensor.name == "token_embd.weight"), None)
    for key in (f"tokenizer.ggml.{name}" for name in ("tokens", "scores", "token_type")):
        entry = file.metadata.get(key)
        if rows and entry and entry.type is ValueType.ARRAY and len(entry.value) > rows:
            file.metadata[key] = replace(entry, value=entry.value[:rows])
            file.changed.append(key)


def _qwen35(file: _Translation) -> None:
    file.rename_keys()
    if len(sections := file.numbers("rope.dimension_sections")) == 3:
        entry = file.metadata[f"{file.prefix}rope.dimension_sections"]
        file.set("rope.dimension_sections", replace(entry, value=[*sections, 0]))

    recurrent = file.numbers("attention.recurrent_layers")
    kv_heads = file.numbers("attention.head_count_kv")  # 0 in a recurrent layer
    if len(set(kv_heads) - {0}) == 1:
        file.set("attention.head_count_kv", Value(ValueType.UINT32, max(kv_heads)))
        recurrent = recurrent or ([not count for count in kv_heads] if 0 in kv_heads else [])
    # llama.cpp prefers the list, so its converter leaves the interval at 4 whatever the list says.
    mtp = file.get("nextn_predict_layers")
    main = recurrent[: len(recurrent) - mtp] if isinstance(mtp, int) else recurrent
    if main and (period := period_of(main)):
        file.set("full_attention_interval", Value(ValueType.UINT32, period))

    names = {tensor.name for tensor in file.tensors}
    for index, tensor in enumerate(file.tensors):
        if tensor.name.endswith(".ssm_dt") and f"{tensor.name}.bias" not in names:
            file.tensors[index] = renamed(tensor, f"{tensor.name}.bias")
            file.changed.append("ssm_dt")


_TRANSLATORS = {"gemma3": _gemma3, "qwen35": _qwen35, "qwen35moe": _qwen35, "qwen4exp": _qwen35}
