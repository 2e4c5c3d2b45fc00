"""A prompt's text as tokens. One that cannot fit is refused at the cost of one that just does."""

from collections.abc import Iterable, Iterator

from blockscale.errors import BlockscaleError
from blockscale.tokenizer.tokenizer import Tokenizer

_BLOCK = 2**16  # characters


def encode_prompt(
    tokenizer: Tokenizer, blocks: Iterable[str], special: bool, longest: int, name: object = "the prompt"
) -> list[int]:
    ids: list[int] = []
    for part in tokenizer.encode_blocks(blocks, special=special):
        if len(ids := ids + part) > longest:
            raise too_long(name, f"at least {len(ids):,}", longest)
    return tokenizer.with_prefix(ids)


def blocks_of(text: str) -> Iterator[str]:
    return (text[start : start + _BLOCK] for start in range(0, len(text), _BLOCK))


def too_long(name: object, tokens: str, longest: int) -> BlockscaleError:
    return BlockscaleError(
        f"{name} has {tokens} tokens, and the context holds {longest:,}; "
        "shorten it, or raise the context (-c)"
    )
