"""A GGUF's hyperparameters, checked as they are read."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.model import Model

_FLOAT32_MAX = float(np.finfo(np.float32).max)

_SHOWN_CHARACTERS = 60


class Settings:
    """Keys are given without the architecture's prefix. It remembers which were asked for."""

    def __init__(self, model: Model) -> None:
        self.source = model.files[0] if model.files else model.name
        self._metadata = model.metadata
        named = model.metadata.get("general.architecture")
        self.architecture = str(named.value) if named else ""
        self.asked: set[str] = set()

    def unasked(self) -> dict[str, object]:
        """The architecture's keys that the model has and nobody has read, with their values."""
        prefix = f"{self.architecture}."
        own = {
            key.removeprefix(prefix): e.value for key, e in self._metadata.items() if key.startswith(prefix)
        }
        return {key: value for key, value in own.items() if key not in self.asked}

    def get(self, key: str, default: object = None) -> object:
        self.asked.add(key)
        return self.peek(key, default)

    def peek(self, key: str, default: object = None) -> object:
        """For one who will not obey the key."""
        found = self._metadata.get(f"{self.architecture}.{key}")
        return default if found is None else found.value

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if not isinstance(value, int) or not least <= value < 2**31:
            raise self.invalid(key, f"a whole number, at least {least}")
        return value

    def real(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not 0 <= value <= _FLOAT32_MAX:
            raise self.invalid(key, "a number that is not negative")
        return float(np.float32(value))  # as a GGUF stores it, so that a checkpoint gives the same

    def shown(self, key: str) -> str:
        value = self.peek(key)
        if isinstance(value, Sequence) and not isinstance(value, str):
            value = list(islice(value, _SHOWN_CHARACTERS))
        return f"{value:.6g}" if isinstance(value, float) else f"{value!r:.{_SHOWN_CHARACTERS}}"

    def invalid(self, key: str, wanted: str) -> BlockscaleError:
        found = "missing" if self.peek(key) is None else self.shown(key)
        return BlockscaleError(
            f"{self.source}: {self.architecture}.{key} is {found}, but running the model needs {wanted}; "
            "convert the original model again"
        )
