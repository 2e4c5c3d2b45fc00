"""A folder's tokenizer, from the files that transformers would take."""

from pathlib import Path

from blockscale.errors import BlockscaleError
from blockscale.files.checkpoint_text import read_optional_json
from blockscale.tokenizer.checkpoint import classes
from blockscale.tokenizer.checkpoint.added_tokens import DECODER, ROLE_KEYS, add_tokens, listed_tokens
from blockscale.tokenizer.checkpoint.byte_level import from_vocab_and_merges
from blockscale.tokenizer.checkpoint.sentencepiece import from_model_file
from blockscale.tokenizer.checkpoint.source import Source
from blockscale.tokenizer.checkpoint.tekken import from_tekken
from blockscale.tokenizer.checkpoint.tokenizer_json import Json, merge_pairs, stages, token_ids


def read_settings(folder: Path) -> Json:
    """special_tokens_map.json wins, but is read only where tokenizer_config.json is of its age."""
    settings = read_optional_json(folder / "tokenizer_config.json")
    if "additional_special_tokens" in settings and not settings.get("extra_special_tokens"):
        settings["extra_special_tokens"] = settings.pop("additional_special_tokens") or []
    if DECODER in settings:
        return settings
    older = read_optional_json(folder / "special_tokens_map.json")
    match settings.get("extra_special_tokens"), older.get("extra_special_tokens"):
        case list(first), list(second):
            older["extra_special_tokens"] = first + second
    own_names = [key for key in settings if key.endswith("_token") and key not in ROLE_KEYS]
    return settings | older | {key: settings[key] for key in own_names if isinstance(settings[key], str)}


def read_source(folder: Path, definition: Json, settings: Json, config: Json) -> tuple[Source, Json]:
    """The tokenizer, and the settings with the defaults of its class."""
    stated, kind = classes.stated_class(settings, config), classes.class_for(settings, config)
    source = _read_vocabulary(folder, definition, settings, bool(kind and kind.rules))
    if not source.ids:
        raise BlockscaleError(f"{folder}: the tokenizer has no tokens; download its files again")
    if kind is None:
        source.warnings.append(
            f"tokenizer_class {stated} is not known, so the tokens are as {source.path.name} describes"
        )
    elif kind is not classes.GENERIC and bool(kind.rules) != source.is_byte_level:
        # The class would make nonsense of this vocabulary. transformers itself sees that for Llama's.
        if stated and kind is not classes.LLAMA:
            source.notes.append(
                f"transformers 5 reads {source.path.name} with {kind.name}, which is for another kind of "
                "vocabulary, and gives other tokens; the file's own rules are kept"
            )
        kind = None
    kind = kind or classes.GENERIC
    if source.path.name == "tekken.json":
        kind = classes.GENERIC
    classes.apply_class(source, kind, settings, config)
    settings = (source.names if kind is classes.GENERIC else kind.names) | settings
    add_tokens(source, kind, settings)
    return source, settings


def _read_vocabulary(folder: Path, definition: Json, settings: Json, prefers_merges: bool) -> Source:
    path, pieces = folder / "tokenizer.json", folder / "tokenizer.model"
    if path.exists():
        if source := _from_definition(path, definition):
            return source
        if not pieces.exists():
            raise BlockscaleError(
                f"{path} is neither byte-level BPE nor BPE with byte fallback; "
                "convert the model with llama.cpp's convert_hf_to_gguf.py, then quantize that GGUF"
            )
        source = from_model_file(pieces, legacy=True)
        source.listed = listed_tokens(path, definition)
        source.unobeyed.append(f"the model in {path.name}, for which that of {pieces.name} stands in")
        return source
    has_merges = (folder / "vocab.json").exists()
    if not (has_merges and prefers_merges):
        if (folder / "tekken.json").exists():
            return from_tekken(folder / "tekken.json")
        if pieces.exists():
            return from_model_file(pieces, legacy=bool(settings.get("legacy", True)))
    if has_merges:
        return from_vocab_and_merges(folder)
    raise BlockscaleError(
        f"{folder} has no tokenizer; copy in the model's tokenizer.json, tokenizer.model, tekken.json, "
        "or vocab.json and merges.txt, with its tokenizer_config.json"
    )


def _from_definition(path: Path, definition: Json) -> Source | None:
    model = definition.get("model")
    # Files from early versions of tokenizers give no type.
    if not isinstance(model, dict) or model.get("type", "BPE") != "BPE":
        return None
    source = Source(path, {}, [], list(stages(definition.get("normalizer"))))
    source.splitters = list(stages(definition.get("pre_tokenizer")))
    if not source.is_byte_level and not model.get("byte_fallback"):
        return None
    source.ids = token_ids(path, model.get("vocab"))
    source.merges = merge_pairs(path, model.get("merges"), source.ids)
    source.options = {key: value for key, value in model.items() if key not in ("type", "vocab", "merges")}
    source.listed = listed_tokens(path, definition)
    return source
