"""What a set of statistics was gathered from: the weights, the tokenizer, and the choice of text."""

import hashlib
from pathlib import Path

import numpy as np

from blockscale.calibration.options import Options
from blockscale.files.model import Model, Value, ValueType
from blockscale.files.piped_text import open_text

# Hashes and numbers, by what they describe.
Provenance = dict[str, str | int | None]

# Other metadata may come and go between two copies of a model, and changes no token.
_OF_TOKENIZER = {
    "tokenizer.ggml.model": "the kind of tokenizer",
    "tokenizer.ggml.pre": "the pre-tokenizer",
    "tokenizer.ggml.tokens": "the vocabulary",
    "tokenizer.ggml.token_type": "the token types",
    "tokenizer.ggml.merges": "the merges",
    "tokenizer.ggml.scores": "the token scores",
    "tokenizer.ggml.add_space_prefix": "the space prefix",
    "tokenizer.ggml.normalizer.nfc": "the normalizer",
    "tokenizer.ggml.add_bos_token": "whether BOS is added",
    "tokenizer.ggml.bos_token_id": "the BOS token",
    "tokenizer.ggml.eos_token_id": "the EOS token",
    "tokenizer.chat_template": "the chat template",
}
_OF_TEXT = {"text": "--calibration-text", "tokens": "--calibration-tokens", "seed": "--seed"}
_LABELS = {"weights": "the weights"} | _OF_TOKENIZER | _OF_TEXT


def provenance_of(model: Model, options: Options) -> Provenance:
    return {
        "weights": _with_rows(b"", model).hexdigest(),
        **{key: _value_digest(model.metadata.get(key)) for key in _OF_TOKENIZER},
        "text": _text_digest(options.text) if options.text else None,
        "tokens": options.tokens,
        "seed": options.seed,
    }


def differences(then: Provenance, now: Provenance) -> list[str]:
    """In words. What `now` lacks may be anything."""
    return [
        _LABELS[key] + f" (it has {then[key]})" * isinstance(then[key], int)
        for key in now
        if then[key] != now[key]
    ]


def is_provenance(found: object) -> bool:
    return isinstance(found, dict) and found.keys() == _LABELS.keys()


def first_release_key(model: Model, provenance: Provenance) -> str:
    """Version 1 of the file has this one hash in place of a provenance. It must never change."""
    start = repr((provenance["tokens"], provenance["seed"]))
    for key in ("tokenizer.ggml.pre", "tokenizer.chat_template"):
        start += ascii(key in model.metadata and model.metadata[key].value)
    digest = _with_rows(start.encode(), model)
    digest.update(bytes.fromhex(str(provenance["text"] or "")))
    return digest.hexdigest()


def _with_rows(start: bytes, model: Model) -> "hashlib._Hash":
    """A row of every tensor, so that a copy of the model in another place gives the same."""
    digest = hashlib.sha256(start)
    for tensor in sorted(model.tensors, key=lambda tensor: tensor.name):
        digest.update(ascii((tensor.name, tensor.rows, tensor.columns)).encode())
        digest.update(tensor.read(tensor.rows // 2, tensor.rows // 2 + 1).tobytes())
    return digest


def _value_digest(entry: Value | None) -> str | None:
    """The same for a converted value as for one that is read back from a GGUF."""
    if entry is None:
        return None
    items = entry.value if entry.type == ValueType.ARRAY else [entry.value]
    if ValueType.STRING in (entry.type, entry.item_type):
        return hashlib.sha256(ascii(list(items)).encode()).hexdigest()
    return hashlib.sha256(np.array(items, "<f4").tobytes()).hexdigest()


def _text_digest(path: Path) -> str:
    with open_text(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
