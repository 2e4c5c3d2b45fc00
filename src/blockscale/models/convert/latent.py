"""The decoder of a mixture with latent attention."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from blockscale.models.convert.base import Hyperparameters
from blockscale.models.convert.config import Config
from blockscale.models.convert.decoder import Block
from blockscale.models.convert.mapping import AnyRule
from blockscale.models.convert.sparse import SparseDecoder
from blockscale.models.convert.steps import Pick, Reshape, Step, Transpose


class LatentDecoder(SparseDecoder):
    defaults = SparseDecoder.defaults | {
        "head_dim": 128,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
    }
    harmless_keys = (*SparseDecoder.harmless_keys, "qk_head_dim")
    rope_types = ("default", "yarn")
    attention_module: ClassVar[str] = "self_attn"
    output_module: ClassVar[str] = "o_proj"

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        config = self.config
        config.require("attention_bias", False)
        self.rank, self.query_rank = config.count("kv_lora_rank"), config.count("q_lora_rank", 0, least=0)
        self.still, self.rotated = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
        self.value_size = config.count("v_head_dim")
        if self.rotated % 2:
            raise config.invalid("qk_rope_head_dim", "even")

    def rotates_neighbours(self) -> bool:
        return True

    def hyperparameters(self) -> Hyperparameters:
        return super().hyperparameters() | {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": self.query_rank,
            "attention.kv_lora_rank": self.rank,
            "attention.key_length": self.rank + self.rotated,
            "attention.value_length": self.rank,
            "attention.key_length_mla": self.still + self.rotated,
            "attention.value_length_mla": self.value_size,
            "rope.dimension_count": self.rotated,
        }

    def attention(self, block: Block) -> Iterator[AnyRule]:
        block, queries = block.inside(self.attention_module), self.heads * (self.still + self.rotated)
        to_neighbours = self._to_neighbours(self.heads, self.still)
        if self.query_rank:
            yield block.weight("attn_q_a", "q_a_proj", (self.query_rank, self.width))
            yield block.weight("attn_q_a_norm", "q_a_layernorm", (self.query_rank,))
            yield block.weight("attn_q_b", "q_b_proj", (queries, self.query_rank), *to_neighbours)
        else:
            yield block.weight("attn_q", "q_proj", (queries, self.width), *to_neighbours)
        shape = self.rank + self.rotated, self.width
        yield block.weight("attn_kv_a_mqa", "kv_a_proj_with_mqa", shape, *self._to_neighbours(1, self.rank))
        yield block.weight("attn_kv_a_norm", "kv_a_layernorm", (self.rank,))
        rows = self.still + self.value_size
        by_head = Reshape((self.heads * rows, self.rank), (self.heads, rows, self.rank))
        yield block.weight(
            "attn_k_b", "kv_b_proj", by_head.old, by_head, Pick(range(self.still), rows), Transpose()
        )
        yield block.weight("attn_v_b", "kv_b_proj", by_head.old, by_head, Pick(range(self.still, rows), rows))
        yield block.weight("attn_output", self.output_module, (self.width, self.heads * self.value_size))

    def _to_neighbours(self, heads: int, before: int) -> list[Step]:
        """For the rotated rows at the end of each head."""
        if self.rotates_neighbours():
            return []
        order = np.arange(heads * (before + self.rotated)).reshape(heads, -1)
        order[:, before:] = order[:, before:].reshape(heads, 2, -1).swapaxes(1, 2).reshape(heads, -1)
        return [Pick(order.ravel().tolist(), order.size)]
