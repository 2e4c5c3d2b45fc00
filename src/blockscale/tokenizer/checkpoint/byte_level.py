"""Byte-level BPE. GGUF holds no splitting rules, only the name of a set that llama.cpp has built in."""

from pathlib import Path

from blockscale.errors import BlockscaleError
from blockscale.files.checkpoint_text import read_json, read_text
from blockscale.tokenizer.checkpoint.source import Source
from blockscale.tokenizer.checkpoint.tokenizer_json import Json, merge_pairs, token_ids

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

# Tokens spell a visible byte as its Latin-1 character, and the others as U+0100 onwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
SPELLING = {byte: chr(byte) for byte in _VISIBLE} | {
    byte: chr(0x100 + index) for index, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


def spelled(data: bytes) -> str:
    return data.decode("latin-1").translate(SPELLING)


def splitters_for(patterns: tuple[str, ...], prefix_space: bool = False) -> list[Json]:
    """A pre-tokenizer's stages."""
    to_bytes = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": False}
    if patterns == (_GPT2,):
        return [to_bytes | {"use_regex": True}]
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    return [
        *(split | {"pattern": {"Regex": pattern}} for pattern in patterns),
        to_bytes | {"use_regex": False},
    ]


def recognised_rules(splitters: list[Json]) -> str | None:
    rules = tuple(rule for stage in splitters for rule in _rules_of(stage))
    return next((name for name, known in SPLITTING_RULES.items() if known == rules), None)


def from_vocab_and_merges(folder: Path) -> Source:
    """These files have no splitting rules."""
    vocab, merges = folder / "vocab.json", folder / "merges.txt"
    ids = token_ids(vocab, read_json(vocab))
    return Source(vocab, ids, merge_pairs(merges, merge_lines(merges), ids), splitters=splitters_for(()))


def merge_lines(path: Path) -> list[str]:
    lines = [line.strip(" \t") for line in read_text(path).split("\n")]
    return [line for line in lines if line and not line.startswith("#version")]


def unknown_rules(path: Path) -> BlockscaleError:
    return BlockscaleError(
        f"{path}: the tokenizer's splitting rules are not recognised (known: {', '.join(SPLITTING_RULES)}); "
        "give llama.cpp's name for them with --tokenizer-pre"
    )


def _rules_of(stage: Json) -> tuple[str | None, ...]:
    """None stands for a rule that no known set has."""
    match stage:
        case {"type": "ByteLevel"}:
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
