"""A checkpoint's tokenizer as GGUF metadata."""

import re
from collections.abc import Sequence
from pathlib import Path

from blockscale.errors import BlockscaleError
from blockscale.files.checkpoint_text import read_optional_json
from blockscale.files.model import Metadata, Value, ValueType
from blockscale.tokenizer import byte_level, sentencepiece, special
from blockscale.tokenizer.chat_template import chat_template_metadata
from blockscale.tokenizer.tokenizer_json import Json
from blockscale.tokenizer.vocabulary import LOOKS_SPECIAL, Token, Vocabulary
from blockscale.words import some_of

PREFIX = "tokenizer.ggml."


def convert_tokenizer(
    folder: Path,
    config: Json,
    *,
    size: int | None = None,
    pre: str | None = None,
    space_prefix: bool | None = None,
) -> tuple[Metadata, list[str], list[str]]:
    """The metadata, and notes and warnings for the user.

    The list is filled up to `size`, the rows of the embedding; without one it ends with the trained tokens.
    `pre` and `space_prefix` override what the files say.
    """
    if pre is not None and not re.fullmatch(r"[\w.-]+", pre):
        raise BlockscaleError(f"--tokenizer-pre takes a name such as qwen2 or llama-bpe, not {pre!r}")
    definition = read_optional_json(folder / "tokenizer.json")
    settings = read_optional_json(folder / "special_tokens_map.json")
    settings |= read_optional_json(folder / "tokenizer_config.json")
    class_name = str(settings.get("tokenizer_class") or config.get("model_type"))
    vocabulary = _read_vocabulary(folder, definition, class_name, pre)
    if pre is not None and vocabulary.pre != pre:
        vocabulary.notes.append("--tokenizer-pre has no effect on a SentencePiece tokenizer")
    tokens = _token_list(folder, vocabulary, special.added_tokens(folder, definition, settings), size)

    framing = special.framing_tokens(definition)
    named = {f"{role}_token": text for role, text in framing.items()}
    named |= {key: value for key, value in settings.items() if value is not None}
    own_ids = {f"{role}_token_id": token_id for role, token_id in vocabulary.special_ids.items()}
    configs = [config, read_optional_json(folder / "generation_config.json"), own_ids]
    ids = special.special_ids(tokens, named, configs)
    for token_id in ids.values():
        if LOOKS_SPECIAL.fullmatch(tokens[token_id].text):
            tokens[token_id] = Token.added(tokens[token_id].text, special=True)

    # llama.cpp's default for the start token varies with the tokenizer, so it is always stated.
    bare_sentencepiece = vocabulary.merges is None and not definition
    flags = {
        "add_space_prefix": (space_prefix, settings.get("add_prefix_space"), vocabulary.space_prefix),
        "add_bos_token": (
            settings.get("add_bos_token"),
            "bos" in framing or (bare_sentencepiece and "bos" in ids),
        ),
        "add_eos_token": (settings.get("add_eos_token"), "eos" in framing or None),
    }
    entries = _vocabulary_entries(vocabulary, tokens)
    entries |= {f"{special.ROLES[role]}_token_id": Value(ValueType.UINT32, i) for role, i in ids.items()}
    for key, opinions in flags.items():
        if stated := [opinion for opinion in opinions if isinstance(opinion, bool)]:
            entries[key] = Value(ValueType.BOOL, stated[0])
    metadata = {PREFIX + key: value for key, value in entries.items()} | chat_template_metadata(
        folder, settings
    )
    _require_unicode(folder, metadata)
    return metadata, vocabulary.notes, vocabulary.warnings


def _read_vocabulary(folder: Path, definition: Json, class_name: str, pre: str | None) -> Vocabulary:
    path = folder / "tokenizer.json"
    model = definition.get("model")
    # Files from early versions of tokenizers give no type.
    is_bpe = isinstance(model, dict) and model.get("type", "BPE") == "BPE"
    if is_bpe and byte_level.is_byte_level(definition):
        return byte_level.from_tokenizer_json(path, definition, pre)
    if (folder / "tokenizer.model").exists():
        return sentencepiece.from_model_file(folder / "tokenizer.model")
    if is_bpe and definition["model"].get("byte_fallback"):
        return sentencepiece.from_tokenizer_json(path, definition)
    if path.exists():
        raise BlockscaleError(
            f"{path} is neither byte-level BPE nor BPE with byte fallback; "
            "convert the model with llama.cpp's convert_hf_to_gguf.py, then quantize that GGUF"
        )
    if (folder / "vocab.json").exists():
        return byte_level.from_vocab_and_merges(folder, class_name, pre)
    raise BlockscaleError(
        f"{folder} has no tokenizer; copy in the model's tokenizer.json, tokenizer.model, "
        "or vocab.json and merges.txt, with its tokenizer_config.json"
    )


def _token_list(
    folder: Path, vocabulary: Vocabulary, added: dict[int, Token], size: int | None
) -> list[Token]:
    if not vocabulary.tokens:
        raise BlockscaleError(f"{folder}: the tokenizer has no tokens; download its files again")
    size = size or len(vocabulary.tokens)
    if (last := max(vocabulary.tokens.keys() - added.keys(), default=0)) >= size:
        raise BlockscaleError(
            f"{folder}: the tokenizer has ids up to {last}, but the model has only {size} embeddings; "
            "use the tokenizer that belongs to this model"
        )
    if beyond := [token.text for token_id, token in added.items() if token_id >= size]:
        vocabulary.notes.append(f"left out added tokens beyond the first {size}: {some_of(beyond)}")
    known = vocabulary.tokens | added
    tokens = [known.get(token_id) or Token.filler(token_id) for token_id in range(size)]

    # llama.cpp aborts on a repeated text. An added token is matched first, so that one keeps it.
    owner = {known[i].text: i for i in (*vocabulary.tokens, *added) if i < size}
    return [token if owner.get(token.text, i) == i else Token.filler(i) for i, token in enumerate(tokens)]


def _vocabulary_entries(vocabulary: Vocabulary, tokens: Sequence[Token]) -> Metadata:
    entries = {
        "model": Value(ValueType.STRING, vocabulary.model),
        "pre": Value(ValueType.STRING, vocabulary.pre),
        "tokens": Value(ValueType.ARRAY, [token.text for token in tokens], ValueType.STRING),
        "token_type": Value(ValueType.ARRAY, [int(token.type) for token in tokens], ValueType.INT32),
    }
    if vocabulary.merges is None:
        entries["scores"] = Value(ValueType.ARRAY, [token.score for token in tokens], ValueType.FLOAT32)
    else:
        entries["merges"] = Value(ValueType.ARRAY, vocabulary.merges, ValueType.STRING)
    return entries


def _require_unicode(folder: Path, metadata: Metadata) -> None:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot."""
    for key, entry in metadata.items():
        if ValueType.STRING in (entry.type, entry.item_type):
            try:
                "".join(entry.value).encode()
            except UnicodeEncodeError as error:
                raise BlockscaleError(
                    f"{folder}: the text for {key} is not valid Unicode; download the tokenizer's files again"
                ) from error
