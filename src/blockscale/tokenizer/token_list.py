"""A source's vocabulary and stages as a GGUF stores them."""

import itertools
import re
from collections.abc import Collection

from blockscale.errors import BlockscaleError
from blockscale.files.model import Metadata, Value, ValueType
from blockscale.tokenizer.byte_level_codec import TAKING_WHOLE_WORDS
from blockscale.tokenizer.checkpoint.byte_level import recognised_rules, unknown_rules
from blockscale.tokenizer.checkpoint.sentencepiece import BYTE_TOKEN, DOUBLING_SPACE, PREPENDING_SPACE
from blockscale.tokenizer.checkpoint.source import Source
from blockscale.tokenizer.merging import merged
from blockscale.tokenizer.vocabulary import MERGED_PIECES, SPACE_MARK, TokenType
from blockscale.words import some_of

ADDED_SCORE = -1000.0
FILLER_SCORE = -10000.0
# Checkpoints forget to mark these as special, even where they name them as the start or the end.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<pad>|<mask>|</assistant>")


def token_entries(source: Source, size: int, with_roles: Collection[int]) -> Metadata:
    """The tokens, filled up to `size`, with their types and their merges or scores."""
    texts, types = [""] * size, [TokenType.UNUSED] * size
    for text, token_id in source.ids.items():
        if token_id < size:
            texts[token_id], types[token_id] = text, TokenType.NORMAL
        elif token_id not in source.added:
            raise BlockscaleError(
                f"{source.path.parent}: the tokenizer has ids up to {max(source.ids.values())}, but the "
                f"model has only {size} embeddings; use the tokenizer that belongs to this model"
            )
    if beyond := [token.content for token_id, token in source.added.items() if token_id >= size]:
        source.notes.append(f"left out added tokens beyond the first {size}: {some_of(beyond)}")

    found_whole = {source.ids[text]: (text, False) for text in source.unbroken}
    found_whole |= {i: (token.content, token.special) for i, token in source.added.items() if i < size}
    is_byte_level = source.is_byte_level
    has_scores = not is_byte_level and not _lists_merges(source)
    scores = _scores(source, texts) if has_scores else [ADDED_SCORE] * size
    if not is_byte_level:
        types = [
            TokenType.BYTE if BYTE_TOKEN.fullmatch(text) else kind
            for text, kind in zip(texts, types, strict=True)
        ]
    for token_id, (text, is_special) in found_whole.items():
        is_control = is_special or (token_id in with_roles and _LOOKS_SPECIAL.fullmatch(text))
        is_control = is_control and text not in source.convention.visible
        texts[token_id], types[token_id] = text, TokenType.CONTROL if is_control else TokenType.USER_DEFINED
        if not is_byte_level:
            scores[token_id] = ADDED_SCORE
            # llama.cpp looks for these in the raw text, before spaces are marked.
            if (
                not is_control
                and text in source.ids
                and (spaced := text.replace(SPACE_MARK, " ")) not in source.ids
            ):
                texts[token_id] = spaced
    texts = [text or f"[PAD{token_id}]" for token_id, text in enumerate(texts)]

    entries = {
        "tokens": Value(ValueType.ARRAY, texts, ValueType.STRING),
        "token_type": Value(ValueType.ARRAY, list(map(int, types)), ValueType.INT32),
    }
    if not is_byte_level:
        entries["scores"] = Value(ValueType.ARRAY, scores, ValueType.FLOAT32)
    if has_scores:
        return entries
    # A space parts the halves, so one inside a half takes its byte-level form.
    merges = [
        left.replace(" ", "\u0120") + " " + right.replace(" ", "\u0120") for left, right in source.merges
    ]
    return entries | {"merges": Value(ValueType.ARRAY, merges, ValueType.STRING)}


def stage_entries(source: Source, pre: str | None) -> tuple[Metadata, list[str]]:
    """What is done to text before merging, and the words that only one side takes whole."""
    entries, words = {}, []
    if source.is_byte_level:
        name = _rules_name(source, pre)
        synonym = name if pre else source.convention.rule_names.get(name, name)
        takes_words = bool(source.options.get("ignore_merges"))
        if takes_words != (synonym in TAKING_WHOLE_WORDS):
            words = _unmerged_tokens(source)
        if not words:
            name = synonym
        elif name == "llama-bpe" and not pre:
            name, words = name if takes_words else "smaug-bpe", []  # the same rules, with every word merged
    else:
        name, words = "default", _unmerged_tokens(source) if source.options.get("ignore_merges") else []
        if pre not in (None, name):
            source.notes.append("--tokenizer-pre has no effect on a SentencePiece tokenizer")
        scheme, prepends = _space_prefix(source)
        entries["add_space_prefix"] = Value(ValueType.BOOL, prepends or scheme != "never")
        if scheme != "never" and not prepends:
            entries["metaspace.prepend_scheme"] = Value(ValueType.STRING, scheme)
    if {"type": "NFC"} in source.normalizers:
        entries["normalizer.nfc"] = Value(ValueType.BOOL, True)
    if _lists_merges(source):
        return {"model": Value(ValueType.STRING, MERGED_PIECES)} | entries, words
    model = Value(ValueType.STRING, "gpt2" if source.is_byte_level else "llama")
    return {"model": model, "pre": Value(ValueType.STRING, name)} | entries, words


def _rules_name(source: Source, pre: str | None) -> str:
    recognised = recognised_rules(source.splitters)
    if not (name := pre or recognised):
        raise unknown_rules(source.path)
    if recognised and name != recognised:
        source.notes.append(
            f"{source.path.name} has the splitting rules of {recognised}, but --tokenizer-pre makes them "
            f"{name}; llama.cpp refuses a name that it does not know"
        )
    return name


def _lists_merges(source: Source) -> bool:
    """llama.cpp puts no space before such a tokenizer's text."""
    has_merges = not source.is_byte_level and source.scores is None
    return source.convention.lists_merges and has_merges and _space_prefix(source) == ("never", False)


def _space_prefix(source: Source) -> tuple[str, bool]:
    """Metaspace's scheme, and whether every text gains a space, even one that starts with one."""
    scheme = _prepend_scheme(source)
    doubles = DOUBLING_SPACE in source.normalizers and scheme == "always"
    return scheme, doubles or PREPENDING_SPACE in source.normalizers


def _prepend_scheme(source: Source) -> str:
    for stage in source.splitters:
        if stage.get("type") == "Metaspace" and stage.get("add_prefix_space") is not False:
            return stage["prepend_scheme"] if stage.get("prepend_scheme") in ("first", "never") else "always"
    return "never"


def _scores(source: Source, texts: list[str]) -> list[float]:
    """llama.cpp first makes the token of highest score, so that is minus the rank of its first merge."""
    if source.scores is not None:
        return (source.scores + [FILLER_SCORE] * len(texts))[: len(texts)]
    ranks = {text: rank for rank, text in enumerate(dict.fromkeys(map("".join, source.merges)))}
    return [-float(ranks.get(text, len(ranks))) if text else FILLER_SCORE for text in texts]


def _unmerged_tokens(source: Source, most: int = 8) -> list[str]:
    """Some trained tokens that merging their characters does not give."""
    ranks = {(left, right): rank for rank, (left, right) in enumerate(source.merges)}
    trained = (
        text for text, i in source.ids.items() if i not in source.added and not BYTE_TOKEN.fullmatch(text)
    )
    # They are rare, and most have been appended to the vocabulary.
    unmerged = (
        text for text in reversed(list(trained)) if len(merged(text, lambda *pair: ranks.get(pair))) > 1
    )
    return list(itertools.islice(unmerged, most))
