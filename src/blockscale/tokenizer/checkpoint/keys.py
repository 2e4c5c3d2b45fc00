"""Every key of the tokenizer's files is obeyed, harmless, named in a warning, or refused."""

from collections.abc import Iterable
from pathlib import Path

from blockscale.errors import BlockscaleError
from blockscale.tokenizer.checkpoint.added_tokens import DECODER, FLAGS
from blockscale.tokenizer.checkpoint.sentencepiece import DOUBLING_SPACE, MARKING_SPACES, PREPENDING_SPACE
from blockscale.tokenizer.checkpoint.source import Source
from blockscale.tokenizer.checkpoint.tokenizer_json import Json, stages
from blockscale.tokenizer.vocabulary import SPACE_MARK
from blockscale.words import some_of

# Of tokenizer_config.json and special_tokens_map.json, besides those that end in _token.
_OBEYED = {
    DECODER, "add_prefix_space", "additional_special_tokens", "chat_template", "extra_special_tokens",
    "fix_mistral_regex", "legacy", "model_specific_special_tokens", "tokenizer_class",
}  # fmt: skip
_HARMLESS = {
    # Batches, which are padded and cut only on request.
    "max_len", "max_length", "model_input_names", "model_max_length", "pad_to_multiple_of",
    "pad_token_type_id", "padding", "padding_side", "return_token_type_ids", "stride", "truncation",
    "truncation_side", "truncation_strategy", "trim_offsets",
    # Records of how the tokenizer was loaded.
    "_commit_hash", "_from_auto", "backend", "device_map", "fast_tokenizer", "files_loaded", "from_slow",
    "is_local", "local_files_only", "merges_file", "name_or_path", "processor_class",
    "special_tokens_map_file", "tokenizer_file", "trust_remote_code", "unsloth_fixed", "use_fast", "verbose",
    "vocab_file", "vocab_size",
    # Reading a reply, and guarding a prompt.
    "chat_control_tokens", "response_schema", "response_template", "sanitize_control_tokens",
    "tool_parser_type",
    # No class of transformers 5 reads these for a BPE model.
    "clean_up_tokenization_spaces", "errors", "pretokenize_regex", "sp_model_kwargs",
    "spaces_between_special_tokens", "use_default_system_prompt",
}  # fmt: skip
_CHANGING = {
    "split_special_tokens": "split_special_tokens",
    "auto_map": "the tokenizer's own code (auto_map)",
}
_DEFINITION = {
    "added_tokens", "decoder", "model", "normalizer", "padding", "post_processor", "pre_tokenizer",
    "truncation", "version",
}  # fmt: skip
_AFFIXES = ("continuing_subword_prefix", "end_of_word_suffix")
_MODEL = {*_AFFIXES, "byte_fallback", "dropout", "fuse_unk", "ignore_merges", "unk_token"}
_STAGES = {
    "post_processor": ("ByteLevel", "TemplateProcessing", "RobertaProcessing", "BertProcessing"),
    "decoder": ("ByteLevel", "Replace", "ByteFallback", "Fuse", "Strip", "Metaspace"),
}


def key_warnings(source: Source, definition: Json, settings: Json) -> list[str]:
    """Of keys whose meaning is not known. A null or false one is taken to ask for nothing."""
    unknown = [
        key
        for key, value in settings.items()
        if value and not key.endswith("_token") and key not in {*_OBEYED, *_HARMLESS, *_CHANGING}
    ]
    unknown += _unknown_flags((settings.get(DECODER) or {}).values())
    parts = [key for key, value in definition.items() if value and key not in _DEFINITION]
    parts += [f"model.{key}" for key, value in source.options.items() if value and key not in _MODEL]
    parts += _unknown_flags(definition.get("added_tokens") or [])
    for key, known in _STAGES.items():
        parts += [
            f"{key} {each.get('type')}"
            for each in stages(definition.get(key))
            if each.get("type") not in known
        ]
    return [
        f"ignored {some_of(keys, 8)} in {name}, not known here; check the tokens against transformers'"
        for name, keys in (("tokenizer_config.json", unknown), ("tokenizer.json", parts))
        if keys
    ]


def unobeyed_settings(source: Source, settings: Json, size: int) -> list[str]:
    """Those that are known to change ids, and have no place in a GGUF."""
    _refuse_affixes(source.path, source.options)
    found = [*source.unobeyed, *(name for key, name in _CHANGING.items() if _asks(settings, key))]
    plain = [{"type": "NFC"}] + (
        [] if source.is_byte_level else [DOUBLING_SPACE, MARKING_SPACES, PREPENDING_SPACE]
    )
    found += [f"the normalizer {stage.get('type')}" for stage in source.normalizers if stage not in plain]
    if source.is_byte_level:
        found += ["add_prefix_space"] * any(stage.get("add_prefix_space") for stage in source.splitters)
    else:
        found += [f"the pre-tokenizer {each.get('type')}" for each in source.splitters if not _is_plain(each)]
        found += ["byte_fallback=false"] * (not source.options.get("byte_fallback"))
    found += ["dropout"] * bool(source.options.get("dropout"))
    for flag in ("lstrip", "rstrip", "single_word"):
        if texts := [repr(t.content) for i, t in source.added.items() if getattr(t, flag) and i < size]:
            found.append(f"{flag} (on {some_of(texts, 2)})")
    return found


def suspected_settings(source: Source) -> list[str]:
    """Those that change ids only with some vocabularies, and are named when the probe finds a difference."""
    added = source.added.values()
    texts = [token.content for token in added]
    joined = "\0".join(texts)
    firsts = {text[0] for text in texts}
    overlap = any(joined.count(text) > 1 or text[-1] in firsts for text in texts)
    suspects = {
        "the Metaspace stage's split": any(
            stage.get("type") == "Metaspace" and stage.get("split", True) for stage in source.splitters
        ),
        "which added tokens are normalized": source.normalizers
        and any(
            token.normalized or not token.content.isascii() or token.content[-1].isalpha() for token in added
        ),
        "the order in which overlapping added tokens are found": overlap,
        "user-defined pieces": source.unbroken,
    }
    return [name for name, is_present in suspects.items() if is_present]


def _asks(settings: Json, key: str) -> bool:
    value = settings.get(key)
    return bool(value.get("AutoTokenizer") if isinstance(value, dict) else value)


def _is_plain(splitter: Json) -> bool:
    """Gemma splits at spaces, of which its normalizer leaves none."""
    is_metaspace = splitter.get("type") == "Metaspace" and splitter.get("replacement") == SPACE_MARK
    return is_metaspace or (splitter.get("type") == "Split" and splitter.get("pattern") == {"String": " "})


def _unknown_flags(entries: Iterable[object]) -> list[str]:
    keys = {key for entry in entries if isinstance(entry, dict) for key, value in entry.items() if value}
    return [f"{key} (of an added token)" for key in sorted(keys - {*FLAGS, "id", "content", "__type"})]


def _refuse_affixes(path: Path, options: Json) -> None:
    for key in _AFFIXES:
        if options.get(key):
            raise BlockscaleError(
                f"{path}: {key} changes the tokens of every word, and a GGUF cannot express it; "
                "use the model in transformers"
            )
