"""The tokenizer files that a folder holds in vain. Most only repeat the others, and need no word."""

from collections.abc import Callable, Iterable
from pathlib import Path

from blockscale.errors import BlockscaleError
from blockscale.files.checkpoint_text import read_json
from blockscale.tokenizer.checkpoint.added_tokens import DECODER
from blockscale.tokenizer.checkpoint.byte_level import merge_lines
from blockscale.tokenizer.checkpoint.sentencepiece import piece_texts
from blockscale.tokenizer.checkpoint.source import Source
from blockscale.tokenizer.checkpoint.special import named_text
from blockscale.tokenizer.checkpoint.tekken import tekken_tokens
from blockscale.tokenizer.checkpoint.tokenizer_json import Json


def ignored_file_notes(source: Source, settings: Json) -> list[str]:
    added = {token.content: token_id for token_id, token in source.added.items()}

    def has_tokens(tokens: Iterable[tuple[str, object]]) -> bool:
        return all(added.get(text, source.ids.get(text)) == token_id for text, token_id in tokens)

    def has_listed(path: Path) -> bool:
        return has_tokens(read_json(path).items())

    def has_pieces(texts: list[str]) -> bool:
        """Added tokens may have taken the place of spare pieces, or follow the last."""
        trained = [(text, token_id) for token_id, text in enumerate(texts) if token_id not in source.added]
        return has_tokens(trained) and len(trained) == len(set(source.ids.values()) - source.added.keys())

    def has_names(path: Path) -> bool:
        names = {key: named_text(value) for key, value in read_json(path).items() if key.endswith("_token")}
        return all(named_text(settings.get(key)) == text for key, text in names.items())

    def has_tekken(path: Path) -> bool:
        special, trained = tekken_tokens(path, read_json(path))
        return has_pieces(special + trained)

    checks: dict[str, Callable[[Path], bool]] = {
        "tokenizer.model": lambda path: has_pieces(piece_texts(path)),
        "tekken.json": has_tekken,
    }
    if source.path.name != "vocab.json":
        checks["vocab.json"] = has_listed
        checks["merges.txt"] = lambda path: merge_lines(path) == list(map(" ".join, source.merges))
    checks.pop(source.path.name, None)
    notes = _notes(source.path, checks)
    if DECODER in settings:
        checks = {"added_tokens.json": has_listed, "special_tokens_map.json": has_names}
        notes += _notes(source.path.with_name("tokenizer_config.json"), checks)
    return notes


def _notes(used: Path, checks: dict[str, Callable[[Path], bool]]) -> list[str]:
    def disagrees(name: str) -> bool:
        try:
            return used.with_name(name).exists() and not checks[name](used.with_name(name))
        except BlockscaleError:
            return True

    stale = " and ".join(filter(disagrees, checks))
    return [f"ignored {stale}, at odds with {used.name}: the tokenizer follows the latter"] if stale else []
