"""A GGUF's hyperparameters, checked as they are read."""

import math

from blockscale.errors import BlockscaleError
from blockscale.files.model import Model


class Settings:
    """Keys are given without the architecture's prefix."""

    def __init__(self, model: Model) -> None:
        self.source = model.files[0] if model.files else model.name
        self._metadata = model.metadata
        named = model.metadata.get("general.architecture")
        self.architecture = str(named.value) if named else ""

    def get(self, key: str, default: object = None) -> object:
        found = self._metadata.get(f"{self.architecture}.{key}")
        return default if found is None else found.value

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if not isinstance(value, int) or not least <= value < 2**31:
            raise self.invalid(key, f"a whole number, at least {least}")
        return value

    def real(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise self.invalid(key, "a number that is not negative")
        return float(value)

    def invalid(self, key: str, wanted: str) -> BlockscaleError:
        found = "missing" if self.get(key) is None else f"{self.get(key)!r:.60}"
        return BlockscaleError(
            f"{self.source}: {self.architecture}.{key} is {found}, but running the model needs {wanted}; "
            "convert the original model again"
        )
