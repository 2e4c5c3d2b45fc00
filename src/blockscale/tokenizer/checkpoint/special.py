"""The tokens that have a role: those around a text, those that end generation, padding and so on."""

from collections.abc import Iterator
from typing import Any

from blockscale.files.model import Metadata, Value, ValueType
from blockscale.tokenizer.checkpoint.source import Source
from blockscale.tokenizer.checkpoint.tokenizer_json import Json, is_token_id, malformed, stages
from blockscale.tokenizer.vocabulary import ROLES
from blockscale.words import some_of

_WRITTEN = [role for role in ROLES if role != "cls"]  # llama.cpp no longer reads that one
_MORE_ENDS = ("eot", "eom")
_SIDES = {"bos": "start", "eos": "end"}


def named_text(setting: object) -> str | None:
    match setting:
        case str(text) | {"content": str(text)}:
            return text
    return None


def named_entries(settings: Json) -> Json:
    """Any key that ends in _token names a token."""
    entries = {key: entry for key, entry in settings.items() if key.endswith("_token")}
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        entries |= settings[key] if isinstance(settings.get(key), dict) else {}
    return entries


def special_entries(
    source: Source, definition: Json, settings: Json, configs: list[Json], size: int
) -> Metadata:
    """The first of `configs` is the one that transformers generates by."""
    id_of = {token.content: token_id for token_id, token in source.added.items() if token_id < size}
    named = {role: id_of.get(named_text(settings.get(f"{role}_token")) or "") for role in _WRITTEN}
    ids = {role: token_id for role, token_id in named.items() if token_id is not None}

    framing = _framing(source, definition, settings, ids)
    for role, tokens in framing.items():
        if len(tokens) > 1 or any(token_id >= size for token_id in tokens):
            source.unobeyed.append(f"the tokens {tokens} at the {_SIDES[role]} of every text")
        if tokens := [token_id for token_id in tokens if token_id < size]:
            ids[role] = tokens[0]
        framing[role] = tokens
    for role in _WRITTEN:
        if given := [token_id for config in configs for token_id in _ids(config, role, size)]:
            ids.setdefault(role, given[0])
    usual = {role: id_of[text] for role, text in source.convention.roles.items() if text in id_of}
    ids = usual | ids

    entries = {
        f"{ROLES[role]}_token_id": Value(ValueType.UINT32, ids[role]) for role in _WRITTEN if role in ids
    }
    # llama.cpp's default for the start token varies with the tokenizer, so it is always stated.
    entries["add_bos_token"] = Value(ValueType.BOOL, bool(framing["bos"]))
    if framing["eos"] or "add_eos_token" in settings:
        entries["add_eos_token"] = Value(ValueType.BOOL, bool(framing["eos"]))
    ends = list(dict.fromkeys(_ids(configs[0], "eos", size)))
    if lost := [repr(given)[:30] for given in _given(configs[0], "eos") if given not in ends]:
        source.notes.append(f"left out {some_of(lost)} of eos_token_id: the model has no such token")
    entries |= {f"{role}_token_id": Value(ValueType.UINT32, ids[role]) for role in _MORE_ENDS if role in ids}
    if source.convention.suppresses and (never := list(_valid(configs[0].get("suppress_tokens"), size))):
        entries["suppress_tokens"] = Value(ValueType.ARRAY, never, ValueType.INT32)
    return entries | _end_entries(source, ends, ids.get("eos"))


def _end_entries(source: Source, ends: list[int], eos: int | None) -> Metadata:
    """llama.cpp has keys for three end tokens. The whole list is kept under the key that Ollama uses."""

    def spell(token_id: int) -> str:
        return repr(source.added[token_id].content) if token_id in source.added else str(token_id)

    if not ends:
        return {}
    extras = [token_id for token_id in ends if token_id != eos]
    entries = {
        f"{role}_token_id": Value(ValueType.UINT32, token_id)
        for role, token_id in zip(_MORE_ENDS, extras, strict=False)
    }
    if more := [spell(token_id) for token_id in extras[2:]]:
        source.notes.append(f"llama.cpp has room for three end tokens, and may write on past {some_of(more)}")
    if eos is not None and eos not in ends:
        source.notes.append(
            f"the eos_token {spell(eos)} is not in the model's eos_token_id, so generation goes on past it, "
            "as in transformers; `chat` and llama.cpp stop there"
        )
    return entries | {"eos_token_ids": Value(ValueType.ARRAY, ends, ValueType.INT32)}


def _given(config: Json, role: str) -> list[Any]:
    given = config.get(f"{role}_token_id")
    return given if isinstance(given, list) else [] if given is None else [given]


def _ids(config: Json, role: str, size: int) -> Iterator[int]:
    return _valid(_given(config, role), size)


def _valid(ids: object, size: int) -> Iterator[int]:
    listed = ids if isinstance(ids, list) else []
    return (int(i) for i in listed if type(i) in (int, float) and 0 <= i < size and i == int(i))


def _framing(source: Source, definition: Json, settings: Json, ids: dict[str, int]) -> dict[str, list[int]]:
    """The ids before (bos) and after (eos) a text. A tokenizer.json overrules the settings."""
    asked = {role: settings.get(f"add_{role}_token") for role in _SIDES}
    if definition:
        framing = _post_processed(source, definition)
        if asked["bos"] in source.convention.bos_settings and "bos" in ids:
            if not framing["bos"]:
                source.notes.append(
                    "a text begins with the start token, as in llama.cpp; transformers adds none"
                )
            framing["bos"], asked["bos"] = framing["bos"] or [ids["bos"]], None
        for role, is_asked in asked.items():
            if isinstance(is_asked, bool) and is_asked != bool(framing[role]):
                source.notes.append(
                    f"ignored add_{role}_token in tokenizer_config.json, as transformers does: "
                    f"tokenizer.json puts {'no' if is_asked else 'a'} token at the {_SIDES[role]} of a text"
                )
        return framing
    if asked["bos"] is None and "bos" in ids and source.path.name == "tekken.json":
        asked["bos"] = True
        source.notes.append("a text begins with the start token, as in transformers with mistral-common")
    elif asked["bos"] is None and "bos" in ids and not source.is_byte_level:
        source.notes.append(
            "no start token is put before a text, as in transformers 5; if the model needs one, "
            "set add_bos_token in tokenizer_config.json"
        )
    return {role: [ids[role]] if is_asked and role in ids else [] for role, is_asked in asked.items()}


def _post_processed(source: Source, definition: Json) -> dict[str, list[int]]:
    sequence: list[int | None] = [None]  # stands for the text
    try:
        for stage in stages(definition.get("post_processor")):
            match stage:
                case {"cls": [_, before], "sep": [_, after]}:
                    sequence = [before, *sequence, after]
                case {"single": pieces, "special_tokens": tokens}:
                    parts = (
                        tokens[p["SpecialToken"]["id"]]["ids"] if "SpecialToken" in p else sequence
                        for p in pieces
                    )
                    sequence = [token_id for part in parts for token_id in part]
            if sequence.count(None) != 1:
                raise ValueError
        text = sequence.index(None)
    except (KeyError, TypeError, ValueError) as error:
        raise malformed(source.path, "post_processor") from error
    around = [token_id for token_id in sequence if token_id is not None]
    if not all(map(is_token_id, around)):
        raise malformed(source.path, "post_processor")
    return {"bos": around[:text], "eos": around[text:]}
