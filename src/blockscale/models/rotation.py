"""Rotary positions, from a GGUF's settings."""

import math
from collections.abc import Collection

import numpy as np

from blockscale.models.ops import Rotation
from blockscale.models.parameters import Parameters
from blockscale.models.settings import Settings

# Over the original context: faster waves are left alone, slower ones fully stretched.
YARN_TURNS = {"beta_fast": 32, "beta_slow": 1}


def frequencies_of(
    settings: Settings,
    base_key: str,
    head_size: int,
    size_key: str = "rope.dimension_count",
    base: float = 1e4,
) -> np.ndarray:
    rotated = settings.count(size_key, head_size)
    if rotated % 2 or rotated > head_size:
        raise settings.invalid(size_key, f"an even number up to {head_size}")
    return (settings.real(base_key, base) or base) ** (-np.arange(0, rotated, 2) / rotated)


def scaled_rotation(
    settings: Settings, parameters: Parameters, head_size: int, neighbours: bool, yarn_keys: Collection[str]
) -> Rotation:
    """Of the file's yarn_* keys, only those that are named have a say."""
    frequencies, gain = frequencies_of(settings, "rope.freq_base", head_size), 1.0
    kind = str(settings.get("rope.scaling.type", "linear"))
    factor = settings.real("rope.scaling.factor", settings.real("rope.scale_linear", 1.0)) or 1.0
    if kind == "linear":
        frequencies = frequencies / factor
    elif kind == "yarn":
        original = settings.count("rope.scaling.original_context_length", settings.count("context_length"))
        per_pair = math.log(frequencies[-1]) / max(len(frequencies) - 1, 1) or -1.0
        turns = (
            (key in yarn_keys and settings.real(f"rope.scaling.yarn_{key}", usual)) or usual
            for key, usual in YARN_TURNS.items()
        )
        first, last = (math.log(2 * math.pi * own / original) / per_pair for own in turns)
        if "truncate" not in yarn_keys or settings.flag("rope.scaling.yarn_truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * len(frequencies) - 1)
        stretched = np.clip((np.arange(len(frequencies)) - first) / max(last - first, 1e-3), 0, 1)
        frequencies = frequencies * (1 - stretched + stretched / factor)
        gain = 1 + 0.1 * math.log(max(factor, 1))
    elif kind != "none":
        raise settings.invalid("rope.scaling.type", "none, linear or yarn")
    gain *= settings.real("rope.scaling.attn_factor", 1.0)
    if divisors := parameters.optional("rope_freqs.weight", len(frequencies)):
        frequencies = frequencies / parameters.read(divisors)
    return Rotation(frequencies, neighbours, gain)
