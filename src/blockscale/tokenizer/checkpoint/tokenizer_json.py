"""The parts of a tokenizer.json that more than one kind of tokenizer has."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeGuard

from blockscale.errors import BlockscaleError

Json = dict[str, Any]
Pairs = Sequence[Sequence[str]]


def malformed(path: Path, part: str) -> BlockscaleError:
    return BlockscaleError(f"{path}: {part} is malformed; download the tokenizer's files again")


def is_token_id(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 2**31


def stages(component: object) -> Iterator[Json]:
    """The members of a normalizer, pre-tokenizer, post-processor or decoder, with sequences flattened."""
    match component:
        case (
            {"normalizers": list(members)}
            | {"pretokenizers": list(members)}
            | {"processors": list(members)}
            | {"decoders": list(members)}
        ):
            for member in members:
                yield from stages(member)
        case dict():
            yield component


def token_ids(path: Path, vocab: object) -> dict[str, int]:
    if not isinstance(vocab, dict) or not all(map(is_token_id, vocab.values())):
        raise malformed(path, "the vocabulary")
    return vocab


def merge_pairs(path: Path, merges: object, ids: dict[str, int]) -> Pairs:
    """A merge is written either as a pair, or as one string with a space between the halves."""
    if not isinstance(merges, list):
        raise malformed(path, "the list of merges")
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]
    with suppress(TypeError, ValueError):  # the slower loop below finds the culprit
        if all(left + right in ids for left, right in pairs):
            return pairs
    for number, pair in enumerate(pairs, 1):
        match pair:
            case [str(left), str(right)] if left + right not in ids:
                raise BlockscaleError(
                    f"{path}: merge {number} makes {left + right!r}, which is not in the vocabulary; "
                    "download the tokenizer's files again"
                )
    raise malformed(path, "a merge")


def merges_by_rank(ranks: Mapping[str, float]) -> Pairs:
    """For a vocabulary that lists no merges: every way to join two tokens into a third, lowest rank first."""
    pairs: list[tuple[str, str]] = []
    for text in sorted(ranks, key=ranks.__getitem__):
        halves = [
            (text[:i], text[i:]) for i in range(1, len(text)) if text[:i] in ranks and text[i:] in ranks
        ]
        pairs += sorted(halves, key=lambda pair: ranks[pair[0]])
    return pairs
