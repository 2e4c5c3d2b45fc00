"""A checkpoint's config.json, checked value by value as it is used."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from blockscale.errors import BlockscaleError
from blockscale.files.checkpoint_text import read_json
from blockscale.files.safetensors.checkpoint import CONFIG

FLOAT32_MAX = 3.4e38
# Where transformers tells a null from an absent key: as many as the heads, false, or none at all.
_NULL_MEANS_SOMETHING = (
    "num_key_value_heads",
    "sliding_window",
    "truncate",
    "q_lora_rank",
    "norm_topk_prob",
    "block_ffn_dim_multiplier",
)
# What a multimodal model's top level says about its language model.
_SHARED_WITH_TEXT = (
    *("model_type", "architectures", "auto_map", "quantization_config", "quantization", "is_causal"),
    *("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id", "configuration_files"),
)


@dataclass(frozen=True)
class Config:
    """A null value counts as absent."""

    path: Path
    values: dict[str, Any]
    outside: dict[str, Any] = field(default_factory=dict)  # the rest of a multimodal model's top level
    asked: set[str] = field(default_factory=set)  # of this config, and of all that are derived from it

    @staticmethod
    def read(folder: Path) -> "Config":
        """Of a multimodal model, its text_config."""
        whole = Config(folder / CONFIG, read_json(folder / CONFIG))
        if not (text := whole.section("text_config")).values:
            return whole
        outside = {key: value for key, value in whole.values.items() if key != "text_config"}
        merged = text.over({key: outside.pop(key) for key in _SHARED_WITH_TEXT if key in outside})
        if whole.get("tie_word_embeddings"):
            merged.values["tie_word_embeddings"] = True
        elif "tie_word_embeddings" in whole and merged.get("tie_word_embeddings"):
            outside["tie_word_embeddings"] = False  # transformers goes by either, depending on the class
        return replace(merged, outside=outside)

    def over(self, defaults: dict[str, Any]) -> "Config":
        given = {key: v for key, v in self.values.items() if v is not None or key in _NULL_MEANS_SOMETHING}
        return replace(self, values=defaults | given)

    def __contains__(self, key: str) -> bool:
        self.asked.add(key)
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if key in self else default

    def section(self, key: str) -> "Config":
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise self.invalid(key, "an object")
        return replace(self, values=values)

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value < 2**32 or value != int(value):
            raise self.invalid(key, "a positive whole number" if least else "a whole number")
        return int(value)

    def real(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < FLOAT32_MAX:
            raise self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def invalid(self, key: str, expected: str) -> BlockscaleError:
        found = f"is {self.values[key]!r:.60}" if key in self else "is missing"
        return BlockscaleError(f"{self.path}: {key} {found}; it must be {expected}")

    def require(self, key: str, *supported: object) -> None:
        """For settings that GGUF cannot express. An absent key passes."""
        if key in self and self.values[key] not in supported:
            raise self.invalid(key, " or ".join(map(repr, supported)) + " for llama.cpp to run this model")
