"""The special tokens that a chat template knows by name, such as `pad_token`.

GGUF's ids give most of them. But they have no place for a model's own names, such as `image_token`, and they
hold ids from config.json that transformers hides from a template. Where that matters, one key lists them all.
"""

import re

from blockscale.files.model import Metadata, Value, ValueType
from blockscale.tokenizer.chat_template import KEY
from blockscale.tokenizer.checkpoint.special import named_entries, named_text
from blockscale.tokenizer.checkpoint.tokenizer_json import Json
from blockscale.tokenizer.vocabulary import PREFIX, ROLES

LISTED = "tokenizer.blockscale.template_tokens"  # items such as "pad_token=<pad>"


def listed_tokens(metadata: Metadata) -> dict[str, str] | None:
    entry = metadata.get(LISTED)
    if not entry or entry.item_type != ValueType.STRING:
        return None
    return {name: text for name, _, text in (item.partition("=") for item in entry.value)}


def tokens_from_ids(metadata: Metadata) -> dict[str, str]:
    tokens = metadata["tokenizer.ggml.tokens"].value
    entries = {f"{role}_token": metadata.get(f"{PREFIX}{own}_token_id") for role, own in ROLES.items()}
    ids = {name: entry.value for name, entry in entries.items() if entry and type(entry.value) is int}
    return {name: tokens[token] for name, token in ids.items() if 0 <= token < len(tokens)}


def template_tokens_metadata(metadata: Metadata, settings: Json) -> Metadata:
    """The list, if a template would not get transformers' prompt without it.

    `settings` are those of tokenizer_config.json, and `metadata` is the rest of the tokenizer's.
    """
    named = _named_in(settings)
    implied, adds_bos = tokens_from_ids(metadata), metadata.get("tokenizer.ggml.add_bos_token")

    def needs_list(template: str) -> bool:
        words = set(re.findall(r"\w+", template))
        writes_bos = "bos_token" in words or implied.get("bos_token", "") in template
        gets_bos = not writes_bos and (adds_bos is None or adds_bos.value)
        return gets_bos or any(named.get(word) != implied.get(word) for word in words)

    templates = (entry.value for key, entry in metadata.items() if key == KEY or key.startswith(f"{KEY}."))
    if not any(map(needs_list, templates)):
        return {}
    items = [f"{name}={text}" for name, text in sorted(named.items())]
    return {LISTED: Value(ValueType.ARRAY, items, ValueType.STRING)}


def _named_in(settings: Json) -> dict[str, str]:
    """transformers' `special_tokens_map`."""
    texts = {name: named_text(entry) for name, entry in named_entries(settings).items()}
    return {name: text for name, text in texts.items() if text is not None}
