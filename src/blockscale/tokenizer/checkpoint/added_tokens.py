"""Added tokens. Up to four files list them, and transformers takes each list in turn."""

from dataclasses import fields, replace
from pathlib import Path

from blockscale.files.checkpoint_text import read_optional_json
from blockscale.tokenizer.checkpoint.classes import GENERIC, TokenizerClass
from blockscale.tokenizer.checkpoint.source import Added, Source
from blockscale.tokenizer.checkpoint.special import named_entries, named_text
from blockscale.tokenizer.checkpoint.tokenizer_json import Json, is_token_id, malformed, token_ids
from blockscale.tokenizer.vocabulary import ROLES
from blockscale.words import some_of

DECODER = "added_tokens_decoder"
FLAGS = [flag.name for flag in fields(Added)][1:]
ROLE_KEYS = [f"{role}_token" for role in ROLES]


def listed_tokens(path: Path, definition: Json) -> dict[int, Added]:
    listed = definition.get("added_tokens") or []
    if not isinstance(listed, list) or not all(
        isinstance(e, dict) and is_token_id(e.get("id")) for e in listed
    ):
        raise malformed(path, "added_tokens")
    return {entry["id"]: _added(path, entry) for entry in listed}


def add_tokens(source: Source, kind: TokenizerClass, settings: Json) -> None:
    """Fill `source.added`. As in `tokenizers`, a new token takes the next free id, whatever its file says."""
    path = source.path.with_name("tokenizer_config.json")
    named, extra = _named_tokens(path, settings), _extra_tokens(path, source, settings)
    stated = _stated_tokens(path, source, settings)
    if source.scores is not None and kind is GENERIC:
        _rename_pieces(source, stated)
        if source.splitters:
            stated = {token_id: replace(token, normalized=False) for token_id, token in stated.items()}
        source.unbroken = {token.content for token in source.symbols if not token.special} & source.ids.keys()
    if extra is None:
        extra = [t for t in source.symbols if t.content in source.ids and t.content not in source.unbroken]
    has_roles = {token.content for token in named}

    tokens = {token.content: token for token in source.listed.values()} if kind is GENERIC else {}
    for _, token in sorted(stated.items()):
        if (earlier := tokens.get(token.content)) != token:
            is_special = token.special or token.content in has_roles or bool(earlier and earlier.special)
            tokens[token.content] = replace(token, special=is_special)
    tokens |= {token.content: token for token in named + extra if token.content not in tokens}
    if kind.respecifies:
        tokens |= {token.content: Added(token.content, special=True) for token in named + extra}
    tokens.pop("", None)

    new = [text for text in tokens if text not in source.ids]
    ids = {text: source.ids[text] for text in tokens if text in source.ids}
    ids |= {text: token_id for token_id, text in enumerate(new, len(source.ids))}
    source.added = {ids[text]: token for text, token in tokens.items()}
    _warn_of_other_ids(source, [*source.listed.items(), *stated.items()], ids)


def _warn_of_other_ids(source: Source, stated: list[tuple[int, Added]], ids: dict[str, int]) -> None:
    changes = {
        token.content: f"{token.content!r} is {ids.get(token.content, 'left out')}, not {token_id}"
        for token_id, token in stated
        if token.content and ids.get(token.content) != token_id
    }
    if changes:
        source.warnings.append(
            "the tokenizer's files disagree about added tokens, which get the ids that transformers gives "
            f"them: {some_of(list(changes.values()))}; if that is wrong, mend {DECODER} or added_tokens.json"
        )


def _stated_tokens(path: Path, source: Source, settings: Json) -> dict[int, Added]:
    if DECODER in settings:
        by_id = settings[DECODER] or {}
        if not isinstance(by_id, dict) or not all(key.isdecimal() and len(key) < 10 for key in by_id):
            raise malformed(path, DECODER)
        return {int(key): _added(path, entry) for key, entry in by_id.items()}
    extra = settings.get("extra_special_tokens")
    given = [*map(settings.get, ROLE_KEYS), *(extra if isinstance(extra, list) else [])]
    # At this point transformers has yet to decode the entries that state their type.
    special = {named_text(entry) for entry in given if not (isinstance(entry, dict) and "__type" in entry)}
    path = path.with_name("added_tokens.json")
    ids = token_ids(path, read_optional_json(path))
    return {i: Added(text, text in special, text not in special) for text, i in ids.items()} | source.listed


def _rename_pieces(source: Source, stated: dict[int, Added]) -> None:
    """An added token may take the place of a spare piece of a SentencePiece model."""
    kept = {text for text, token_id in source.ids.items() if token_id not in stated}
    source.ids = {
        stated[i].content if i in stated and stated[i].content not in kept else text: i
        for text, i in source.ids.items()
    }


def _named_tokens(path: Path, settings: Json) -> list[Added]:
    names = dict.fromkeys(ROLE_KEYS) | named_entries(settings)
    given = [_added(path, entry) for entry in names.values() if isinstance(entry, str | dict)]
    return [replace(token, special=True) for token in given]


def _extra_tokens(path: Path, source: Source, settings: Json) -> list[Added] | None:
    """None if the settings have no such list."""
    extra = settings.get("extra_special_tokens")
    if extra is None or isinstance(extra, dict):
        # A SentencePiece model's own symbols overwrite the older key.
        extra = None if source.scores is not None else settings.get("additional_special_tokens")
    if extra is not None and not isinstance(extra, list):
        raise malformed(path, "the list of special tokens")
    return None if extra is None else [_added(path, entry) for entry in extra]


def _added(path: Path, entry: object) -> Added:
    match entry:
        case str(text):
            return Added(text, special=True)
        case {"content": str(text), **rest}:
            flags = {"normalized": not rest.get("special")} | rest
            return Added(text, **{flag: bool(flags.get(flag)) for flag in FLAGS})
    raise malformed(path, "an added token")
