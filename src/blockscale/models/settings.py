"""A GGUF's hyperparameters, checked as they are read."""

from collections.abc import Sequence
from itertools import islice
from typing import cast

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.model import Model
from blockscale.models.blocks import MOST_LAYERS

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

    def counts(self, key: str, length: int, default: int | None = None, least: int = 1) -> list[int]:
        """The first of a list, or one for all."""
        if (values := self._list(key)) is None:
            return [self.count(key, default, least)] * length
        if len(values) < length or not all(isinstance(n, int) and least <= n < 2**63 for n in values):
            raise self.invalid(key, f"{length} whole numbers, each at least {least}")
        return values[:length]

    def reals(self, key: str, length: int, default: float) -> list[float]:
        if (values := self._list(key)) is None:
            return [self.real(key, default)] * length
        if len(values) < length or not all(isinstance(x, float) and 0 <= x <= _FLOAT32_MAX for x in values):
            raise self.invalid(key, f"{length} numbers that are not negative")
        return np.array(values[:length], np.float32).tolist()

    def flag(self, key: str, default: bool) -> bool:
        if (value := self.get(key, default)) not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def is_list(self, key: str) -> bool:
        value = self.peek(key)
        return isinstance(value, Sequence) and not isinstance(value, str)

    def _list(self, key: str) -> list | None:
        return list(islice(cast(Sequence, self.get(key)), MOST_LAYERS)) if self.is_list(key) else None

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
