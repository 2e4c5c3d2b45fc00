"""A token list as GGUF stores it, and the rules for tokens added on top of a trained one."""

import re
from dataclasses import dataclass, field
from enum import IntEnum

SPACE_MARK = "\u2581"  # SentencePiece's stand-in for a space
ADDED_SCORE = -1000.0
FILLER_SCORE = -10000.0
# Many checkpoints forget to mark these as special.
LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True, slots=True)
class Token:
    text: str
    type: TokenType = TokenType.NORMAL
    score: float = 0.0

    @staticmethod
    def added(text: str, special: bool) -> "Token":
        if special or LOOKS_SPECIAL.fullmatch(text):
            return Token(text, TokenType.CONTROL, ADDED_SCORE)
        # llama.cpp looks for these in the raw text, before spaces are marked.
        return Token(text.replace(SPACE_MARK, " "), TokenType.USER_DEFINED, ADDED_SCORE)

    @staticmethod
    def filler(token_id: int) -> "Token":
        return Token(f"[PAD{token_id}]", TokenType.UNUSED, FILLER_SCORE)


@dataclass
class Vocabulary:
    model: str  # llama.cpp's name for the algorithm: gpt2 (byte-level BPE) or llama (SentencePiece)
    pre: str  # its name for the rules that split text beforehand
    tokens: dict[int, Token]
    merges: list[str] | None = None  # byte-level BPE; SentencePiece merges by score
    space_prefix: bool | None = None
    special_ids: dict[str, int] = field(default_factory=dict)  # the model file's own, by role
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
