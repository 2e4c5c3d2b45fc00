"""What llama.cpp's converter knows of a family's tokenizer, and its files do not say."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Convention:
    rule_names: Mapping[str, str] = field(default_factory=dict)  # its synonyms for sets of splitting rules
    roles: Mapping[str, str] = field(default_factory=dict)  # tokens for the roles that the files leave open
    # The values of add_bos_token that give a start token, even if tokenizer.json puts none before a text.
    bos_settings: tuple[bool | None, ...] = ()
    lists_merges: bool = False  # SentencePiece-style BPE is stored with its merges, not with scores
    visible: tuple[str, ...] = ()  # special tokens that llama.cpp's parsers must see in a reply
    suppresses: bool = False  # suppress_tokens of generation_config.json is stored


_GEMMA_MARKUP = (
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>",
    '<|"|>',
)  # fmt: skip
_GLM_ROLES = {"bos": "[gMASK]", "unk": "<|endoftext|>", "eot": "<|user|>", "eom": "<|observation|>"}
# By the start of the text model's type.
_CONVENTIONS = {
    "deepseek_v": Convention(bos_settings=(True,)),
    "gemma4": Convention(
        bos_settings=(True, False, None), lists_merges=True, visible=_GEMMA_MARKUP, suppresses=True
    ),
    "glm4_moe": Convention({"llama-bpe": "glm4"}, _GLM_ROLES),
    "granite": Convention({"llama-bpe": "dbrx", "smollm": "refact"}),
    "lfm2": Convention({"llama-bpe": "lfm2"}),
    "muse_glimmer": Convention(roles={"eot": "<|eot|>"}),
}


def convention_for(model_type: str) -> Convention:
    return next((own for start, own in _CONVENTIONS.items() if model_type.startswith(start)), Convention())
