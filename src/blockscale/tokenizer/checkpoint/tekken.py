"""Mistral's tekken.json: byte-level BPE whose tokens are ranked, and whose merges follow from the ranks."""

import base64
from pathlib import Path

from blockscale.files.checkpoint_text import read_json
from blockscale.tokenizer.checkpoint.byte_level import spelled, splitters_for
from blockscale.tokenizer.checkpoint.source import Added, Source
from blockscale.tokenizer.checkpoint.tokenizer_json import Json, malformed, merges_by_rank

# Early files do not list their special tokens, and leave them to Mistral's library.
_UNLISTED = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]",
    "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
)  # fmt: skip
_NAMES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_MOST_SPECIAL_TOKENS = 2**20


def from_tekken(path: Path) -> Source:
    content = read_json(path)
    special, trained = tekken_tokens(path, content)
    if not isinstance(pattern := content["config"].get("pattern"), str):
        raise malformed(path, "the pattern")
    return Source(
        path,
        {text: token for token, text in enumerate([*special, *trained])},
        merges_by_rank({text: rank for rank, text in enumerate(trained)}),
        splitters=splitters_for((pattern,)),
        options={"ignore_merges": True},
        listed={token: Added(text, special=True) for token, text in enumerate(special)},
        names={key: text for key, text in _NAMES.items() if text in special},
    )


def tekken_tokens(path: Path, content: Json) -> tuple[list[str], list[str]]:
    """The special tokens, and the trained ones that follow them."""
    try:
        config, listed = content["config"], content.get("special_tokens")
        by_rank = (
            dict(enumerate(_UNLISTED)) if listed is None else {e["rank"]: e["token_str"] for e in listed}
        )
        special = [by_rank[rank] for rank in range(len(by_rank))]
        count = config.get("default_num_special_tokens") or len(special)
        if not len(special) <= count <= _MOST_SPECIAL_TOKENS or not all(
            type(text) is str for text in special
        ):
            raise malformed(path, "the list of special tokens")
        special += [f"<SPECIAL_{token}>" for token in range(len(special), count)]
        size = config.get("default_vocab_size")
        entries = content["vocab"][: None if size is None else max(0, size - count)]
        return special, [spelled(base64.b64decode(entry["token_bytes"])) for entry in entries]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise malformed(path, "the vocabulary") from error
