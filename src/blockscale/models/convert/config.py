"""A checkpoint's config.json, checked value by value as it is used."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockscale.errors import BlockscaleError
from blockscale.files.checkpoint_text import read_json
from blockscale.files.safetensors.checkpoint import CONFIG

FLOAT32_MAX = 3.4e38


@dataclass(frozen=True)
class Config:
    """A null value counts as absent."""

    path: Path
    values: dict[str, Any]

    @staticmethod
    def read(folder: Path) -> "Config":
        """A multimodal model's text_config is laid over the top level."""
        whole = Config(folder / CONFIG, read_json(folder / CONFIG))
        merged = whole.section("text_config").over(whole.values)
        if whole.get("tie_word_embeddings"):
            merged.values["tie_word_embeddings"] = True
        return merged

    def over(self, defaults: dict[str, Any]) -> "Config":
        return Config(self.path, defaults | {key: v for key, v in self.values.items() if v is not None})

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if key in self else default

    def section(self, key: str) -> "Config":
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise self.invalid(key, "an object")
        return Config(self.path, values)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 2**32 or value != int(value):
            raise self.invalid(key, "a positive whole number")
        return int(value)

    def real(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < FLOAT32_MAX:
            raise self.invalid(key, "a positive number")
        return float(value)

    def invalid(self, key: str, expected: str) -> BlockscaleError:
        found = f"is {self.values[key]!r:.60}" if key in self else "is missing"
        return BlockscaleError(f"{self.path}: {key} {found}; it must be {expected}")

    def require(self, key: str, *supported: object) -> None:
        """For settings that GGUF cannot express. An absent key passes."""
        if key in self and self.values[key] not in supported:
            raise self.invalid(key, " or ".join(map(repr, supported)) + " for llama.cpp to run this model")
