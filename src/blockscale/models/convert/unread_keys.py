"""Keys of config.json that the conversion never asked for. Each is known to be harmless, or announced."""

import re
from collections.abc import Iterator
from typing import Any

from blockscale.errors import BlockscaleError
from blockscale.models.convert.base import Architecture
from blockscale.models.convert.config import Config
from blockscale.words import some_of

MTP_KEYS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers")
_HARMLESS = re.compile(
    "|".join(
        (
            # Who saved it, and how to load it.
            r"_.*|.*_version|.*_config_dict|model_type|architectures|name_or_path|model_name|.*dtype|bf16|fp16"
            r"|.*_implementation|use_flash_att.*|unsloth_.*|transformers\.js_config|is_llama_config|use_bfloat16"
            r"|transformers_weights|torchscript|tokenizer_class|prefix|cache_implementation|keys_to_ignore_at_inference",
            # Training.
            r".*dropout.*|.*_pdrop|initializer_.*|gradient_checkpointing|pretraining_tp|router_aux_loss_coef|aux_loss_alpha|seq_aux"
            r"|init_method|mtp_loss_scaling_factor|router_jitter_noise|tf_legacy_loss|ignore_index|finetuning_task|task_specific_params",
            # What a call returns, and heads that a language model does not have.
            r"output_(attentions|hidden_states|router_logits|scores|past)|return_dict.*|use_cache"
            r"|chunk_size_feed_forward|id2label|label2id|num_labels|problem_type|is_decoder"
            r"|tie_encoder_decoder|cross_attention_hidden_size",
            # Generation, whose settings transformers takes from generation_config.json. The tokenizer's ids.
            r"m(ax|in)_length|do_sample|early_stopping|num_beam.*|num_return_sequences|temperature|top_[kp]"
            r"|typical_p|.*_penalty|.*no_repeat_ngram_size|bad_words_ids|.*suppress_tokens"
            r"|remove_invalid_values|.*_token_(id|index)",
            # The weights say whether there is an MTP head.
            *MTP_KEYS,
            # Towers, which are left out with a note.
            r"(vision|image|video|audio|mm|projector|multimodal|spatial_merge)_.*|language_model_only",
        )
    )
)
# Keys with a value at which they do nothing.
_IDLE = {
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "pruned_heads": {},
    "mlp_only_layers": [],
    "attention_bias": False,
    "mlp_bias": False,
    "qkv_bias": False,
    "shared_expert_intermediate_size": 0,
    "rope_interleaved": False,
    "use_mrope": False,
    "use_sliding_window": False,
    "partial_rotary_factor": 1,
    "norm_topk_prob": False,
    "moe_layer_freq": 1,
    "ep_size": 1,
}
# transformers obeys these in any architecture, and a GGUF cannot.
_NOT_OBEYED = {
    "per_layer_config": "gives layers settings of their own, which cannot be converted",
    "configuration_files": "points to other config files; copy the one that applies over this one",
}


def refuse_unobeyed_keys(config: Config, architecture: type[Architecture]) -> None:
    for key, meaning in _NOT_OBEYED.items():
        if config.get(key) and not (key == "per_layer_config" and architecture.reads_per_layer_config):
            raise BlockscaleError(f"{config.path}: {key} {meaning}")


def own_code_warnings(config: Config) -> Iterator[str]:
    if config.get("auto_map"):
        yield (
            f"{config.path.name} names the model's own code (auto_map), which is neither run nor copied; the "
            f"output is transformers' own {config.get('model_type', 'model')!s:.60}, and that code may differ"
        )


def unread_key_warnings(config: Config, architecture: Architecture) -> Iterator[str]:
    """`config` is as it was read. Call this last, when the conversion has asked for all that it needs."""
    idle = _IDLE | architecture.idle_values

    def matters(key: str, value: Any) -> bool:
        is_harmless = key in architecture.harmless_keys or _HARMLESS.fullmatch(key)
        all_full = key == "layer_types" and value == ["full_attention"] * min(architecture.layers, 2**16)
        return not (is_harmless or all_full or value is None or idle.get(key) == value)

    yield from own_code_warnings(config)
    unread = [key for key, value in _entries(config) if key not in config.asked and matters(key, value)]
    if unread:
        yield (
            f"ignored {some_of(list(dict.fromkeys(unread)), 20)} in {config.path.name}, which "
            f"{architecture.name} does not use; if that should change the model, the output is wrong"
        )
    inside = architecture.config.values
    if misplaced := [k for k, v in config.outside.items() if inside.get(k) != v and matters(k, v)]:
        yield (
            f"ignored {some_of(misplaced, 20)} at the top of {config.path.name}; "
            "the language model's settings are those in text_config"
        )


def _entries(config: Config) -> Iterator[tuple[str, Any]]:
    """With those of the rope settings, which may have a section for each kind of layer."""
    for key, value in config.values.items():
        yield key, value
        if key in ("rope_parameters", "rope_scaling") and isinstance(value, dict):
            for section in (value, *value.values()):
                yield from section.items() if isinstance(section, dict) else ()
