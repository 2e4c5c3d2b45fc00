"""Rotary position settings, in the layouts of transformers 4 and 5."""

import numpy as np

from blockscale.models.convert.base import Hyperparameters
from blockscale.models.convert.config import Config

ORIGINAL_CONTEXT = "original_max_position_embeddings"
YARN_KEYS = {
    "extrapolation_factor": "yarn_ext_factor",
    "attn_factor": "yarn_attn_factor",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
}
# llama.cpp runs YaRN with these values, whatever the file says.
YARN_FIXED = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale_all_dim": None,
}


def rope_settings(config: Config) -> Config:
    """Those of the full-attention layers, in one section that always has a rope_type."""
    rope = config.section("rope_parameters")
    if "full_attention" in rope:
        rope = rope.section("full_attention")
    scaling = config.section("rope_scaling")
    kind = scaling.get("rope_type") or scaling.get("type") or rope.get("rope_type") or rope.get("type")
    top_level = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    merged = scaling.over(rope.over(top_level).values)
    overriding = Config(
        config.path, {"rope_type": kind or "default", ORIGINAL_CONTEXT: config.get(ORIGINAL_CONTEXT)}
    )
    return overriding.over(merged.values)


def rope_hyperparameters(rope: Config, context: int) -> Hyperparameters:
    keys: Hyperparameters = {"rope.freq_base": rope.real("rope_theta")}
    kind = rope.get("rope_type")
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.real("factor")}
    if kind == "yarn":
        keys["rope.scaling.original_context_length"] = rope.count(ORIGINAL_CONTEXT, context)
        keys |= {
            f"rope.scaling.{key}": rope.real(given) for given, key in YARN_KEYS.items() if rope.get(given)
        }
    return keys


def rope_notes(rope: Config, context: int) -> list[str]:
    kind = rope.get("rope_type")
    if kind == "dynamic":
        return [f"GGUF has no dynamic rope scaling: keep contexts within {context} tokens"]
    tuned = [key for key, fixed in YARN_FIXED.items() if rope.get(key, fixed) != fixed]
    if kind == "yarn" and tuned:
        return [f"llama.cpp does not take YaRN's {', '.join(tuned)} from the file: results may differ"]
    return []


def llama3_divisors(rope: Config, head_size: int) -> np.ndarray:
    """Long waves are slowed by `factor`, short ones are left alone, and those between are blended."""
    factor = rope.real("factor", 8)
    low, high = rope.real("low_freq_factor", 1), rope.real("high_freq_factor", 4)
    wavelengths = 2 * np.pi * rope.real("rope_theta") ** (np.arange(0, head_size, 2) / head_size)
    turns = rope.count(ORIGINAL_CONTEXT, 8192) / wavelengths
    unslowed = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns > low
    return (1 / ((1 - unslowed) / factor + unslowed)).astype(np.float32)
