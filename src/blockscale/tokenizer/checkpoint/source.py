"""A checkpoint's tokenizer in the terms of tokenizer.json, whichever files it came from."""

from dataclasses import dataclass, field
from pathlib import Path

from blockscale.tokenizer.checkpoint.conventions import Convention
from blockscale.tokenizer.checkpoint.tokenizer_json import Json, Pairs


@dataclass(frozen=True)
class Added:
    """A token that is found in the text before the rest is split. The fields are those of `tokenizers`."""

    content: str
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


@dataclass
class Source:
    path: Path
    ids: dict[str, int]  # the trained tokens
    merges: Pairs
    normalizers: list[Json] = field(default_factory=list)
    splitters: list[Json] = field(default_factory=list)  # the pre-tokenizer's stages
    options: Json = field(default_factory=dict)  # the BPE model's other keys
    listed: dict[int, Added] = field(default_factory=dict)  # the file's added tokens, by its own ids
    names: Json = field(default_factory=dict)  # its defaults for bos_token and the like
    # Only a SentencePiece model has these: scores in place of merges, and its control and user's pieces.
    scores: list[float] | None = None
    symbols: list[Added] = field(default_factory=list)
    unbroken: set[str] = field(default_factory=set)  # trained tokens that are cut out before merging

    convention: Convention = field(default_factory=Convention)
    added: dict[int, Added] = field(default_factory=dict)  # of all files, by transformers' ids
    unobeyed: list[str] = field(default_factory=list)  # settings that change ids and have no place in GGUF
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def is_byte_level(self) -> bool:
        return any(stage.get("type") == "ByteLevel" for stage in self.splitters)
