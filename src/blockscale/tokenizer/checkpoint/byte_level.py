"""Byte-level BPE. GGUF holds no splitting rules, only the name of a set that llama.cpp has built in."""

import re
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
# Laguna starts a piece at each run of line breaks. `_LINES` matches those pieces whole.
_LINE_BREAKS = r"(?:\r?\n)+(?!\r?\n)"
_LINES = r"(?:\r?\n)+(?:[^\r\n]|\r(?!\n))*"
# DeepSeek V2 lists the code points of most letters that have a case.
_CASED_LETTERS = (
    "41-5a 61-7a b5 c0-d6 d8-f6 f8-1ba 1bc-1bf 1c4-293 295-2af 370-373 376 377 37b-37d 37f 386 388-38a 38c "
    "38e-3a1 3a3-3f5 3f7-481 48a-52f 531-556 10a0-10c5 13a0-13f5 13f8-13fd 1c90-1cba 1cbd-1cbf 1d00-1d2b "
    "1d6b-1d77 1d79-1d9a 1e00-1f15 1f18-1f1d 1f20-1f45 1f48-1f4d 1f50-1f57 1f59 1f5b 1f5d 1f5f-1f7d "
    "1f80-1fb4 1fb6-1fbc 1fbe 1fc2-1fc4 1fc6-1fcc 1fd0-1fd3 1fd6-1fdb 1fe0-1fec 1ff2-1ff4 1ff6-1ffc 2102 "
    "2107 210a-2113 2115 2119-211d 2124 2126 2128 212a-212d 212f-2134 2139 213c-213f 2145-2149 214e 2183 "
    "2184 2c00-2c7b 2c7e-2ce4 2ceb-2cee 2cf2 2cf3 a640-a66d a680-a69b a722-a76f a771-a787 a78b-a78e "
    "ab70-abbf fb00-fb06 fb13-fb17 ff21-ff3a ff41-ff5a 10400-1044f 104b0-104d3 104d8-104fb 10c80-10cb2 "
    "10cc0-10cf2 118a0-118df 1e900-1e943"
)


def _one_of(code_points: str) -> str:
    return "[" + re.sub(r"(\w+) ?", lambda found: chr(int(found[1], 16)), code_points) + "]"


def _any_of(*patterns: str) -> tuple[str]:
    return ("|".join([*patterns, _SPACES]),)


_QWEN2 = _any_of(_CONTRACTIONS, _LEAD + r"\p{L}+", _DIGIT, _SYMBOLS + r"[\r\n]*")
# For each name, the regular expressions that split the text, one after the other.
SPLITTING_RULES: dict[str, tuple[str, ...]] = {
    "gpt-2": (_GPT2,),
    "smollm": (_DIGIT, _GPT2),
    "llama-bpe": _any_of(_CONTRACTIONS, _LEAD + r"\p{L}+", _DIGIT + "{1,3}", _SYMBOLS + r"[\r\n]*"),
    "qwen2": _QWEN2,
    "qwen35": _any_of(_CONTRACTIONS, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),
    "tekken": _any_of(*_CASED_WORDS, _DIGIT, _SYMBOLS + r"[\r\n/]*"),
    "gpt-4o": _any_of(
        *(f"{word}{_CONTRACTIONS}?" for word in _CASED_WORDS), _DIGIT + "{1,3}", _SYMBOLS + r"[\r\n/]*"
    ),
    "deepseek-llm": (
        r"[\r\n]",
        rf"\s?{_one_of(_CASED_LETTERS)}+",
        rf"\s?{_one_of('21-2f 3a-7e ff01-ff0f ff1a-ff5e 2018-201f 3000-3002')}+",
        r"\s+$",
        _one_of("4e00-9fa5 800-4e00 ac00-d7ff") + "+",
        _DIGIT,
    ),
    "deepseek-v3": (
        _DIGIT + "{1,3}",
        _one_of("4e00-9fa5 3040-309f 30a0-30ff") + "+",
        *_any_of(
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
            r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
            r" ?[\p{P}\p{S}]+[\r\n]*",
        ),
    ),
    "laguna": (_LINES, *_QWEN2),
    "bailingmoe2": (
        rf"'(?i:[sdmt]|ll|ve|re)|{_LEAD}\p{{L}}+|{_DIGIT}|{_SYMBOLS}[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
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
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "MergedWithNext"}:
            return (_LINES if pattern == _LINE_BREAKS else None,)
        # A pattern that stands alone matches every character, so keeping only the matches loses nothing.
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"} | {
            "type": "Split",
            "pattern": {"Regex": str(pattern)},
            "behavior": "Removed",
            "invert": True,
        }:
            # These two never need to give back what they matched, so it is the same if they are possessive.
            pattern = pattern.replace(f"{_LEAD}+", _LEAD).replace(f"{_SYMBOLS}+", _SYMBOLS)
            return (pattern.replace("\r", r"\r").replace("\n", r"\n"),)
    return (None,)
