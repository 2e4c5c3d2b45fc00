"""What a tensor's name and shape say about it: whether it is quantized, and which rule routes it."""

import re
from enum import StrEnum

from blockscale.files.model import LazyTensor
from blockscale.formats import F8_E4M3, MXFP4, FloatFormat
from blockscale.models.blocks import block_of


class Role(StrEnum):
    OUTPUT = "output"
    EMBEDDING = "embedding"
    TIED = "tied"  # the embedding of a model with no output tensor, which is then its head too
    Q = "q"
    K = "k"
    V = "v"
    ATTENTION_OUTPUT = "o"
    UP = "up"
    GATE = "gate"
    DOWN = "down"
    MTP_PROJECTION = "mtp"
    OTHER = "other"


FEED_FORWARD = (Role.UP, Role.GATE, Role.DOWN)
HEADS = (Role.OUTPUT, Role.TIED)
TABLES = (Role.EMBEDDING, *HEADS)

# The first that matches decides.
_ROLE_PATTERNS = {
    Role.OUTPUT: re.compile(r"^output\.weight$|nextn\.shared_head_head"),
    Role.EMBEDDING: re.compile(r"^(per_layer_)?token_embd\.weight$|nextn\.embed_tokens"),
    Role.V: re.compile(r"attn_(qkv|qkv_gate|kv_b|v)\.weight"),
    Role.K: re.compile(r"attn_k\.weight"),
    Role.Q: re.compile(r"attn_q\.weight"),
    Role.ATTENTION_OUTPUT: re.compile(r"attn_output\.weight"),
    Role.UP: re.compile(r"ffn_up"),
    Role.GATE: re.compile(r"ffn_gate"),
    Role.DOWN: re.compile(r"ffn_down"),
    Role.MTP_PROJECTION: re.compile(r"^fc\.weight$|nextn\.(eh|e|h)_proj|mtp\.(pre|post)_projection"),
}

# Matrices that are small, or that llama.cpp uses in operations which take floats alone.
_NEVER_QUANTIZED = re.compile(
    r"""
      _norm\.weight | ffn_gate_inp\.weight | ffn_gate_tid2eid\.weight
    | ssm_conv1d | shortconv\.conv\.weight | altup | laurel | per_layer_model_proj | attn_rel_b\.weight
    | \.position_embd | ^position_embd\.weight$ | ^token_types\.weight$
    | sam\.(pos_embd|neck\.|net_) | \.rel_pos | \.patch_(embd|merger)
    | time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight
    | engram_gate\.weight | indexer\.[kq]_proj\.weight | conv2d_spatial\.weight | conv_dw
    | ^a\.conv1d\. | ^a\.gen\.wav\.quant\. | a\.rvq\.codebook | mm\.a\.code_embd
    """,
    re.VERBOSE,
)
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_NEVER_QUANTIZED_IN = {
    "glm5-next": rf"hc_|{_INDEXER}|indexer_compressor_(gate|ape)"
    r"|(ssm_([fg]_[ab]|beta)|attn_(kv_a_mqa|[kv]_b))\.weight",
    **dict.fromkeys(("inkling2", "inkling2_loop"), r"(_conv|_clip|_res_query|attn_rel_bias)\.weight|\.loop_"),
    "kimi-k31": _INDEXER,
    "limite": r"attn_(ve_)?gate\.weight|mudd_",
    "metis16": r"^depth_mem_|^cont_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "vllm-decision2": r"^decision\.",
    "xing4_0": "hc_",
    "zaya1": "ffn_router_|cca_conv_grp",
}


def role_of(name: str) -> Role:
    return next((role for role, pattern in _ROLE_PATTERNS.items() if pattern.search(name)), Role.OTHER)


def file_order(name: str) -> tuple[int, str]:
    """llama-quantize's sort key: tensors outside the blocks, then block by block."""
    block = block_of(name)
    return -1 if block is None else block, name


def stored_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Without the leading 1s, which llama.cpp neither counts nor writes."""
    while len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return shape


def is_eligible(tensor: LazyTensor, architecture: str) -> bool:
    fmt, own_exceptions = tensor.format, _NEVER_QUANTIZED_IN.get(architecture)
    holds_weights = isinstance(fmt, FloatFormat) or fmt.block_size > 1 or fmt == F8_E4M3
    return (
        holds_weights
        and len(stored_shape(tensor.shape)) >= 2
        and tensor.name.endswith("weight")
        and not _NEVER_QUANTIZED.search(tensor.name)
        and not (own_exceptions and re.search(own_exceptions, tensor.name))
        and not (architecture == "deepseek4" and fmt == MXFP4)  # trained in that type
    )
