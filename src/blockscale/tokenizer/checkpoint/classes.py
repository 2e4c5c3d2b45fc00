"""transformers' tokenizer classes. Most take only a vocabulary from the files, and bring their stages."""

from dataclasses import dataclass, field

from blockscale.tokenizer.checkpoint.byte_level import SPLITTING_RULES, recognised_rules, splitters_for
from blockscale.tokenizer.checkpoint.sentencepiece import BYTE_TOKEN, MARKING_SPACES, metaspace
from blockscale.tokenizer.checkpoint.source import Source
from blockscale.tokenizer.checkpoint.tokenizer_json import Json


@dataclass(frozen=True)
class TokenizerClass:
    name: str
    names: Json = field(default_factory=dict)  # defaults for bos_token and the like
    rules: str | None = None  # if it is byte-level
    nfc: bool = False
    respecifies: bool = False  # it adds every named token again, as a special one with no other flag


def _names(**texts: str) -> Json:
    return {f"{role}_token": text for role, text in texts.items()}


_END = "<|endoftext|>"
GENERIC = TokenizerClass("TokenizersBackend")  # obeys the files
GPT2 = TokenizerClass("GPT2Tokenizer", _names(bos=_END, eos=_END, unk=_END), "gpt-2")
QWEN2 = TokenizerClass("Qwen2Tokenizer", _names(eos=_END, unk=_END, pad=_END), "qwen2", True, True)
QWEN35 = TokenizerClass("Qwen3_5Tokenizer", QWEN2.names, "qwen35", True)
LLAMA = TokenizerClass("LlamaTokenizer", _names(bos="<s>", eos="</s>", unk="<unk>"))
GEMMA = TokenizerClass(
    "GemmaTokenizer", _names(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
)

_BY_NAME = {kind.name: kind for kind in (GENERIC, GPT2, QWEN2, QWEN35, LLAMA, GEMMA)} | {
    "PreTrainedTokenizer": GENERIC,
    "PythonBackend": GENERIC,
}
_MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "ministral3", "mixtral")
_GRANITE_TYPES = ("granite", "granitemoe", "granitemoehybrid", "granitemoeshared")
# For these model types, transformers does not believe tokenizer_class.
_IMPOSED = {
    "qwen2": QWEN2,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"), QWEN35),
    **dict.fromkeys((*_MISTRAL_TYPES, *_GRANITE_TYPES, "glm4_moe", "glm4_moe_lite"), GENERIC),
}
_USUAL = {
    "gpt2": GPT2,
    "qwen3": QWEN2,
    "qwen3_moe": QWEN2,
    "qwen3_5_text": QWEN35,
    "gemma3": GEMMA,
    "gemma3_text": GEMMA,
}
_LARGE_VOCABULARY = 100_000  # below it, transformers ignores fix_mistral_regex


def stated_class(settings: Json, config: Json) -> str:
    return str(settings.get("tokenizer_class") or config.get("tokenizer_class") or "").removesuffix("Fast")


def class_for(settings: Json, config: Json) -> TokenizerClass | None:
    """What AutoTokenizer chooses, if it is known here."""
    model_type, stated = str(config.get("model_type")), stated_class(settings, config)
    return _IMPOSED.get(model_type) or (_BY_NAME.get(stated) if stated else _USUAL.get(model_type, GENERIC))


def apply_class(source: Source, kind: TokenizerClass, settings: Json, config: Json) -> None:
    """Put the class's stages in place of the file's."""
    prefix_space = settings.get("add_prefix_space")
    if kind is GENERIC:
        is_large_mistral = config.get("model_type") in _MISTRAL_TYPES and len(source.ids) > _LARGE_VOCABULARY
        if settings.get("fix_mistral_regex") and is_large_mistral and source.is_byte_level:
            source.splitters = splitters_for(SPLITTING_RULES["tekken"])
    elif kind.rules:
        _apply_byte_level(source, kind, kind.rules, bool(prefix_space))
    else:
        source.normalizers, source.splitters, source.options = [MARKING_SPACES], [], {"byte_fallback": True}
        if kind is LLAMA:
            scheme = "never" if prefix_space is False else "always" if settings.get("legacy") else "first"
            source.normalizers, source.splitters = [], [metaspace(scheme)]
        if source.scores is not None and not _scores_follow_ids(source, source.scores):
            source.notes.append(
                f"tokens are merged by their scores in {source.path.name}, as SentencePiece does; "
                f"transformers 5's {kind.name} goes by their ids, and may give other tokens"
            )


def _scores_follow_ids(source: Source, scores: list[float]) -> bool:
    symbols = {token.content for token in source.symbols} | set(source.names.values())
    merged = (
        text
        for text in source.ids
        if len(text) > 1 and text not in symbols and not BYTE_TOKEN.fullmatch(text)
    )
    in_order = [scores[source.ids[text]] for text in merged]
    return in_order == sorted(in_order, reverse=True)


def _apply_byte_level(source: Source, kind: TokenizerClass, rules: str, prefix_space: bool) -> None:
    own = recognised_rules(source.splitters)
    if len(source.splitters) > 1 and own != rules:
        # Somebody chose these rules and trained with them. So did SmolLM2, which is too common for a note.
        if (own, kind) != ("smollm", GPT2):
            source.notes.append(
                f"text is split by the rules in {source.path.name}, as in transformers 4; version 5 puts "
                f"{kind.name}'s ({rules}) in their place, and may give other tokens"
            )
        return
    source.splitters = splitters_for(SPLITTING_RULES[rules], prefix_space)
    source.normalizers, source.options = [{"type": "NFC"}] if kind.nfc else [], {}
