"""What to make of a GGUF's keys that its network did not ask for, or asked for in vain.

A network obeys a key by reading it, so these tables need no entry for a key that an architecture reads.
"""

import math
import re
from collections.abc import Sequence

from blockscale.errors import BlockscaleError
from blockscale.models.gguf.other_writers import period_of
from blockscale.models.network import Network
from blockscale.models.settings import Settings

_HARMLESS = re.compile(
    r"""
    # The tensors' shapes say as much.
      vocab_size | (expert_(shared_)?)?feed_forward_length | attention\.(value_length|head_dim)
    # These qualify something that the network does not have, or it would have read them.
    | attention\.layer_norm_(rms_)?epsilon | expert_used_count | expert_group_used_count | rope\.freq_base_swa
    | attention\.sliding_window_pattern | rope\.scaling\.original_context_length
    # Images, sound, and the head of an embedding model. On text, the sections of a rotation all turn alike.
    | (vision|audio|mm|classifier)\..* | \w+_token_id | embedding_length_out
    | rope\.dimension_sections | (rope\.)?mrope_(sections?|interleaved)
    # Labels, and what early converters wrote for Qwen2.
    | use_parallel_residual | rope\.scaling\.finetuned | tensor_data_layout
    """,
    re.VERBOSE,
)
# The values at which a key asks for what every network does anyway.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("attention.causal", "ssm.v_head_reordered"), (True,)),
    **dict.fromkeys(("expert_weights_norm", "norm_top_k_prob", "rope.scaling.yarn_truncate"), (True,)),
    **dict.fromkeys(("embedding_scale", "logit_scale", "residual_scale", "expert_weights_scale"), (0, 1)),
    **dict.fromkeys(("expert_group_count", "expert_gating_func"), (0, 1)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), (0,)),
    **dict.fromkeys(("attention.clamp_kqv", "attention.max_alibi_bias", "attention.scale"), (0,)),
    **dict.fromkeys(("expert_shared_count", "leading_dense_block_count", "pooling_type"), (0,)),
    "rope.section_order": ("tyxz",),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_beta_fast": (32,),
    "rope.scaling.yarn_beta_slow": (1,),
}
# What any other value means to the runtime that the file was written for.
_OTHER_FUNCTIONS = {
    "attention.causal": "its attention is not causal: each token also sees those after it",
    "attention.recurrent_layers": "its recurrent layers follow no regular pattern",
    "attention.key_length_swa": "its sliding layers have heads of another size",
    "attention.value_length_swa": "its sliding layers have heads of another size",
    "rope.dimension_count_swa": "its sliding layers rotate another part of each head",
    "rope.section_order": "its rotation has its sections in another order",
    "expert_group_count": "its router chooses among groups of experts",
    "ssm.v_head_reordered": "its value heads are in the checkpoint's order",
}
_IGNORED_BY_LLAMA_CPP = re.compile(
    r"rope\.scaling\.yarn_(ext_factor|attn_factor|beta_fast|beta_slow|truncate)"
)


def refuse_other_functions(network: Network) -> None:
    settings = network.settings
    for key in _in_force(network):
        if key in _OTHER_FUNCTIONS:
            raise BlockscaleError(
                f"{settings.source}: {settings.architecture}.{key} is {settings.shown(key)}, so "
                f"{_OTHER_FUNCTIONS[key]}, and blockscale cannot run or calibrate it; "
                "quantize it without calibration, and run it with the program that it was made for"
            )


def account_for_keys(network: Network) -> tuple[list[str], list[str]]:
    """Notes and warnings. The network must have been traced."""
    settings, notes, warnings = network.settings, [], []
    keys = _in_force(network)
    if "pooling_type" in keys:
        keys.remove("pooling_type")
        warnings.append(
            f"{settings.source} is an embedding model or a reranker ({_listed(settings, ['pooling_type'])}); "
            "it is run as if it predicted the next token, so its text, perplexity and divergence mean little"
        )
    if as_llama_cpp := [key for key in keys if _IGNORED_BY_LLAMA_CPP.fullmatch(key)]:
        notes.append(f"ignored, as in llama.cpp: {_listed(settings, as_llama_cpp)}")
    if unknown := [key for key in keys if key not in as_llama_cpp]:
        warnings.append(
            f"{settings.source} has keys that are not obeyed, so results may differ from those of the "
            f"program that it was made for: {_listed(settings, unknown)}"
        )
    if missing := [key for key in _needed(settings) if key in settings.asked and settings.peek(key) is None]:
        names = ", ".join(f"{settings.architecture}.{key}" for key in missing)
        warnings.append(
            f"{settings.source} has no {names}; llama.cpp's default is used, and may be wrong for this model"
        )
    return notes, warnings


def _in_force(network: Network) -> list[str]:
    """The keys that were not read, and may matter."""
    return [
        key
        for key, value in network.settings.unasked().items()
        if not (_HARMLESS.fullmatch(key) or _is_neutral(network, key, value))
    ]


def _is_neutral(network: Network, key: str, value: object) -> bool:
    settings = network.settings
    if isinstance(value, Sequence) and not isinstance(value, str):
        if key == "attention.recurrent_layers":
            return period_of(value[: network.layers]) == settings.peek("full_attention_interval", 1)
        return key == "attention.rope_pattern" and all(value)
    if key == "attention.sliding_window" and isinstance(value, int):
        return not 0 < value < network.context_length
    if key == "attention.scale" and isinstance(value, float) and value:
        return math.isclose(value, network.head_size**-0.5, rel_tol=1e-6)
    if key.endswith("_swa"):
        return value == settings.peek(key.removesuffix("_swa"), network.head_size)
    return value in _NEUTRAL.get(key, ())


def _needed(settings: Settings) -> list[str]:
    """Keys that converters always write, and whose defaults no tensor's shape would contradict."""
    keys = ["rope.freq_base", "attention.sliding_window"]
    if settings.peek("ssm.state_size") is not None:  # such models rotate only a part of each head
        keys.append("rope.dimension_count")
    if (
        settings.peek("rope.scaling.type") in ("linear", "yarn")
        and settings.peek("rope.scale_linear") is None
    ):
        keys += "rope.scaling.factor", "rope.scaling.original_context_length"
    return keys


def _listed(settings: Settings, keys: list[str]) -> str:
    return ", ".join(f"{settings.architecture}.{key} = {settings.shown(key)}" for key in keys)
