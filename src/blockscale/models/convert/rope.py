"""Rotary position settings, in the layouts of transformers 4 and 5."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from blockscale.models.convert.base import Hyperparameters
from blockscale.models.convert.config import Config
from blockscale.models.rotation import YARN_TURNS

ORIGINAL_CONTEXT = "original_max_position_embeddings"
# llama.cpp's converter writes these. Its runtime, like ours, reads them for few architectures.
_YARN_KEYS = {
    "extrapolation_factor": "yarn_ext_factor",
    "attn_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
}
_YARN_UNUSED_BY_TRANSFORMERS = ("attn_factor", "extrapolation_factor")
# What stays the same however positions are stretched.
_UNSCALED_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section")


class Rope:
    """Those of the full-attention layers."""

    def __init__(self, config: Config, yarn_keys: Collection[str] = ()) -> None:
        """`yarn_keys` are those that the network obeys."""
        self._yarn_keys = yarn_keys
        own, scaling = config.section("rope_parameters"), config.section("rope_scaling")
        top_level = {key: config.values.get(key) for key in _UNSCALED_KEYS}
        self.warnings: list[str] = []
        if "full_attention" in own:
            own = own.section("full_attention")
        elif scaling.values:
            own = replace(own, values={key: own.values.get(key) for key in _UNSCALED_KEYS})
            self.warnings += _lost_in_transformers(scaling.over(own.values), scaling.over(top_level))
        merged = scaling.over(own.over(top_level).values)
        kind = scaling.get("rope_type", scaling.get("type")) or own.get("rope_type", own.get("type"))
        self.kind = kind or "default"
        overriding = {"rope_type": self.kind, ORIGINAL_CONTEXT: config.get(ORIGINAL_CONTEXT)}
        self.settings = replace(config, values=overriding).over(merged.values)
        self._trained = config.count("max_position_embeddings")

    @property
    def context(self) -> int:
        """YaRN that is added by hand leaves max_position_embeddings as it was."""
        if self.kind != "yarn":
            return self._trained
        return max(self._trained, min(int(self._original_context * self._factor), 2**31 - 1))

    def hyperparameters(self) -> Hyperparameters:
        rope = self.settings
        keys: Hyperparameters = {"rope.freq_base": rope.real("rope_theta")}
        if self.kind in ("linear", "yarn"):
            keys |= {"rope.scaling.type": self.kind, "rope.scaling.factor": self._factor}
        if self.kind == "yarn":
            if self._original_context < 2 * math.pi:  # no wave fits, and runtimes disagree on the result
                raise rope.invalid(ORIGINAL_CONTEXT, "the length that the model was trained on")
            if rope.real("rope_theta") <= 1:
                raise rope.invalid("rope_theta", "over 1")
            keys["rope.scaling.original_context_length"] = self._original_context
            keys |= {
                f"rope.scaling.{key}": rope.real(given)
                for given, key in _YARN_KEYS.items()
                if rope.get(given)
            }
            if "truncate" in self._yarn_keys and "truncate" in rope.values:
                keys["rope.scaling.yarn_truncate"] = rope.flag("truncate")
            if self.extra_gain != 1:
                keys["rope.scaling.attn_factor"] = self.extra_gain
        return keys

    @property
    def extra_gain(self) -> float:
        """transformers' factor on rotated values, over the one that llama.cpp derives by itself."""
        rope = self.settings
        if self.kind != "yarn":
            return 1
        slope = 0.1 * math.log(max(self._factor, 1))
        gain = 1 + slope
        if all([rope.get("mscale"), rope.get("mscale_all_dim")]):
            gain = (1 + slope * rope.real("mscale")) / (1 + slope * rope.real("mscale_all_dim"))
        return rope.real("attention_factor", gain) / (1 + slope)

    def notes(self) -> list[str]:
        rope, notes = self.settings, []
        if self.kind == "dynamic":
            rope.real("factor")
            notes.append(f"GGUF has no dynamic rope scaling: keep contexts within {self.context} tokens")
        if self.kind != "yarn":
            return notes
        tuned = [key for key, usual in YARN_TURNS.items() if (rope.get(key) or usual) != usual]
        if not rope.get("truncate", "truncate" not in rope.values):
            tuned.append("truncate")
        if "truncate" in tuned and "truncate" in self._yarn_keys:
            notes.append(
                "llama.cpp ignores YaRN's truncate, so its results differ a little from transformers'"
            )
        if tuned := [key for key in tuned if key not in self._yarn_keys]:
            notes.append(
                f"llama.cpp does not take YaRN's {', '.join(tuned)} from the file, and nor does blockscale: "
                "results differ from transformers'"
            )
        if unused := [key for key in _YARN_UNUSED_BY_TRANSFORMERS if rope.get(key, 1) != 1]:
            notes.append(f"YaRN's {', '.join(unused)} has no effect, here as in llama.cpp and transformers")
        if self.context != self._trained:
            notes.append(f"YaRN stretches the context length from {self._trained} to {self.context} tokens")
        return notes

    def rotated(self, head_size: int) -> int:
        return rotated_part(self.settings, head_size)

    def llama3_divisors(self, head_size: int) -> np.ndarray:
        """Long waves are slowed by `factor`, short ones are left alone, and those between are blended."""
        rope = self.settings
        factor = rope.real("factor", 8)
        low, high = rope.real("low_freq_factor", 1), rope.real("high_freq_factor", 4)
        wavelengths = 2 * np.pi * rope.real("rope_theta") ** (np.arange(0, head_size, 2) / head_size)
        turns = self._original_context / wavelengths
        unslowed = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns > low
        return (1 / ((1 - unslowed) / factor + unslowed)).astype(np.float32)

    @property
    def _original_context(self) -> int:
        return self.settings.count(ORIGINAL_CONTEXT, self._trained)

    @property
    def _factor(self) -> float:
        implied = self._trained / self._original_context if self.kind == "yarn" else None
        return self.settings.real("factor", implied)


def rotated_part(rope: Config, head_size: int) -> int:
    size = int(head_size * rope.real("partial_rotary_factor", 1))
    if size % 2 or not 0 < size <= head_size:
        raise rope.invalid(
            "partial_rotary_factor", f"at most 1, and leave an even part of {head_size} entries"
        )
    return size


def _lost_in_transformers(ours: Config, theirs: Config) -> list[str]:
    """There rope_scaling replaces all of rope_parameters, which nobody who adds it by hand intends."""
    return [
        f"{key} is taken from rope_parameters, but rope_scaling hides that from transformers, which uses "
        f"{theirs.values[key]!r:.30}; to make them agree, merge rope_scaling into rope_parameters"
        for key in ("rope_theta", "partial_rotary_factor")
        if theirs.values[key] is not None and ours.values[key] not in (None, theirs.values[key])
    ]
