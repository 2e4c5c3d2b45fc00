"""A text file as the chunks of tokens that llama.cpp would evaluate."""

from array import array
from pathlib import Path

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.plain_text import text_blocks
from blockscale.progress import Observer
from blockscale.tokenizer.tokenizer import Tokenizer


def read_chunks(
    tokenizer: Tokenizer,
    path: Path,
    size: int,
    count: int | None,
    observer: Observer,
    *,
    skip: int = 0,
    special: bool = False,
) -> np.ndarray:
    """[chunks, size] of int32. The file is read no further than `count` chunks need."""
    needed = (skip + 2) * size
    wanted = None if count is None else max(needed, (skip + count) * size)
    ids = array("i", tokenizer.prefix)
    for part in tokenizer.encode_blocks(text_blocks(path, observer), special=special):
        ids.extend(part)
        if wanted and len(ids) >= wanted:
            break
    if len(ids) < needed:
        raise BlockscaleError(
            f"{path} has {len(ids):,} tokens, and at least {needed:,} are needed for chunks of {size:,}; "
            "give a longer text or a smaller -c"
        )
    chunks = np.frombuffer(ids, np.int32, len(ids) // size * size).reshape(-1, size)[skip:][:count]
    if count and len(chunks) < count:
        observer.warned(f"{path} gives only {len(chunks):,} of the {count:,} chunks asked for")
    if tokenizer.prefix:
        chunks[:, 0] = tokenizer.prefix[0]
    return chunks
