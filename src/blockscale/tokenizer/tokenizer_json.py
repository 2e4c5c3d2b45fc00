"""The parts of a tokenizer.json that more than one kind of tokenizer has."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from blockscale.errors import BlockscaleError

Json = dict[str, Any]


def malformed(path: Path, part: str) -> BlockscaleError:
    return BlockscaleError(f"{path}: {part} is malformed; download the tokenizer's files again")


def is_token_id(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**31


def stages(component: object) -> Iterator[Json]:
    """The members of a normalizer, pre-tokenizer or post-processor, with sequences flattened."""
    match component:
        case (
            {"normalizers": list(members)} | {"pretokenizers": list(members)} | {"processors": list(members)}
        ):
            for member in members:
                yield from stages(member)
        case dict():
            yield component


def token_ids(path: Path, vocab: object) -> dict[str, int]:
    if not isinstance(vocab, dict) or not all(map(is_token_id, vocab.values())):
        raise malformed(path, "the vocabulary")
    return vocab


def merge_pairs(path: Path, merges: object, ids: dict[str, int]) -> list[tuple[str, str]]:
    """A merge is written either as a pair, or as one string with a space between the halves."""
    if not isinstance(merges, list):
        raise malformed(path, "the list of merges")
    pairs = []
    for merge in merges:
        match merge.split(" ") if isinstance(merge, str) else merge:
            case [str(left), str(right)] if left + right in ids:
                pairs.append((left, right))
            case [str(left), str(right)]:
                raise BlockscaleError(
                    f"{path}: merge {len(pairs) + 1} makes {left + right!r}, which is not in the vocabulary; "
                    "download the tokenizer's files again"
                )
            case _:
                raise malformed(path, f"merge {len(pairs) + 1}")
    return pairs
