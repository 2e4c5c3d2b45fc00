"""Byte-level BPE. GGUF holds no splitting rules, only the name of a set that llama.cpp has built in."""

from pathlib import Path

from blockscale.errors import BlockscaleError
from blockscale.files.checkpoint_text import read_json, read_text
from blockscale.tokenizer.tokenizer_json import Json, merge_pairs, stages, token_ids
from blockscale.tokenizer.vocabulary import Token, Vocabulary

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _any_of(*patterns: str) -> tuple[str]:
    return ("|".join([*patterns, _SPACES]),)


# For each name, the regular expressions that split the text, one after the other.
SPLITTING_RULES: dict[str, tuple[str, ...]] = {
    "gpt-2": (_GPT2,),
    "smollm": (_DIGIT, _GPT2),
    "llama-bpe": _any_of(_CONTRACTIONS, _LEAD + r"\p{L}+", _DIGIT + "{1,3}", _SYMBOLS + r"[\r\n]*"),
    "qwen2": _any_of(_CONTRACTIONS, _LEAD + r"\p{L}+", _DIGIT, _SYMBOLS + r"[\r\n]*"),
    "qwen35": _any_of(_CONTRACTIONS, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),
    "tekken": _any_of(*_CASED_WORDS, _DIGIT, _SYMBOLS + r"[\r\n/]*"),
    "gpt-4o": _any_of(
        *(f"{word}{_CONTRACTIONS}?" for word in _CASED_WORDS), _DIGIT + "{1,3}", _SYMBOLS + r"[\r\n/]*"
    ),
}
# With vocab.json and merges.txt alone, the rules are in transformers' class for the tokenizer or model.
RULES_OF_CLASS = {
    "gpt2": "gpt-2",
    "qwen2": "qwen2",
    "qwen3": "qwen2",
    "qwen3moe": "qwen2",
    "qwen35": "qwen35",
    "qwen35moe": "qwen35",
}


def is_byte_level(definition: Json) -> bool:
    return any(stage.get("type") == "ByteLevel" for stage in stages(definition.get("pre_tokenizer")))


def from_tokenizer_json(path: Path, definition: Json, pre: str | None) -> Vocabulary:
    rules = tuple(rule for stage in stages(definition["pre_tokenizer"]) for rule in _rules_of(stage))
    recognised = next((name for name, known in SPLITTING_RULES.items() if known == rules), None)
    pre = pre or recognised
    if pre is None:
        raise _unknown_rules(path)
    model = definition["model"]
    ids = token_ids(path, model.get("vocab"))
    vocabulary = _vocabulary(pre, ids, merge_pairs(path, model.get("merges"), ids))
    if recognised and pre != recognised:
        vocabulary.notes.append(
            f"{path.name} has the splitting rules of {recognised}, but --tokenizer-pre makes them {pre}; "
            "llama.cpp refuses a name that it does not know"
        )
    # NFC leaves nearly all text as it is.
    if any(stage.get("type") != "NFC" for stage in stages(definition.get("normalizer"))):
        vocabulary.notes.append(f"{path.name} normalizes text, which llama.cpp does not: tokens may differ")
    return vocabulary


def from_vocab_and_merges(folder: Path, class_name: str, pre: str | None) -> Vocabulary:
    vocab, merges = folder / "vocab.json", folder / "merges.txt"
    family = class_name.lower().replace("_", "").partition("tokenizer")[0]
    pre = pre or RULES_OF_CLASS.get(family)
    if pre is None:
        raise _unknown_rules(vocab)
    lines = [line.strip(" \t") for line in read_text(merges).split("\n")]
    lines = [line for line in lines if line and not line.startswith("#version")]
    ids = token_ids(vocab, read_json(vocab))
    return _vocabulary(pre, ids, merge_pairs(merges, lines, ids))


def _rules_of(stage: Json) -> tuple[str | None, ...]:
    """None stands for a rule that no known set has."""
    match stage:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return (_GPT2,) if stage.get("use_regex", True) else ()
        case {"type": "Digits", "individual_digits": True}:
            return (_DIGIT,)
        # The known patterns match every character, so keeping only the matches loses nothing.
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"} | {
            "type": "Split",
            "pattern": {"Regex": str(pattern)},
            "behavior": "Removed",
            "invert": True,
        }:
            return (pattern.replace("\r", r"\r").replace("\n", r"\n"),)
    return (None,)


def _vocabulary(pre: str, ids: dict[str, int], pairs: list[tuple[str, str]]) -> Vocabulary:
    tokens = {token_id: Token(text) for text, token_id in ids.items()}
    # A space parts the halves, so one inside a half takes its byte-level form.
    merges = [" ".join(half.replace(" ", "\u0120") for half in pair) for pair in pairs]
    return Vocabulary("gpt2", pre, tokens, merges)


def _unknown_rules(path: Path) -> BlockscaleError:
    return BlockscaleError(
        f"{path}: the tokenizer's splitting rules are not recognised (known: {', '.join(SPLITTING_RULES)}); "
        "give llama.cpp's name for them with --tokenizer-pre"
    )
