"""Added tokens, and the tokens that have a role: start, end, padding and so on."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from blockscale.files.checkpoint_text import read_optional_json
from blockscale.tokenizer.tokenizer_json import Json, is_token_id, malformed, stages, token_ids
from blockscale.tokenizer.vocabulary import Token

# transformers' names, and GGUF's (with its spelling).
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}


def added_tokens(folder: Path, definition: Json, settings: Json) -> dict[int, Token]:
    """Three files may list them. tokenizer.json has the last word."""
    path = folder / "added_tokens.json"
    tokens = {i: Token.added(text, False) for text, i in token_ids(path, read_optional_json(path)).items()}

    by_id = settings.get("added_tokens_decoder") or {}
    if not isinstance(by_id, dict) or not all(key.isdecimal() and len(key) < 10 for key in by_id):
        raise malformed(folder / "tokenizer_config.json", "added_tokens_decoder")
    for key, entry in by_id.items():
        tokens[int(key)] = _added_token(folder / "tokenizer_config.json", entry)

    listed = definition.get("added_tokens") or []
    if not isinstance(listed, list) or not all(
        isinstance(e, dict) and is_token_id(e.get("id")) for e in listed
    ):
        raise malformed(folder / "tokenizer.json", "added_tokens")
    return tokens | {entry["id"]: _added_token(folder / "tokenizer.json", entry) for entry in listed}


def _added_token(path: Path, entry: object) -> Token:
    if not isinstance(entry, dict) or not isinstance(entry.get("content"), str):
        raise malformed(path, "an added token")
    return Token.added(entry["content"], bool(entry.get("special")))


def special_ids(tokens: Sequence[Token], settings: Json, configs: Sequence[Json]) -> dict[str, int]:
    """By role: the token that the tokenizer's settings name, or else the first id that a config gives."""
    id_of = {token.text: token_id for token_id, token in enumerate(tokens)}

    def candidates(role: str) -> Iterator[object]:
        match settings.get(f"{role}_token"):
            case str(text) | {"content": str(text)}:
                yield id_of.get(text)
        for config in configs:
            given = config.get(f"{role}_token_id")
            yield from given if isinstance(given, list) else [given]

    found = {role: [i for i in candidates(role) if type(i) is int and 0 <= i < len(tokens)] for role in ROLES}
    return {role: ids[0] for role, ids in found.items() if ids}


def framing_tokens(definition: Json) -> dict[str, str]:
    """What tokenizer.json puts before (bos) and after (eos) a text."""
    framing = {}
    for stage in stages(definition.get("post_processor")):
        match stage:
            case {"single": [{"SpecialToken": {"id": str(text)}}, _, *_]} | {"cls": [str(text), _]}:
                framing["bos"] = text
        match stage:
            case {"single": [*_, _, {"SpecialToken": {"id": str(text)}}]} | {"sep": [str(text), _]}:
                framing["eos"] = text
    return framing
