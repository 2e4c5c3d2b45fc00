"""GLM-4.5 to 4.7: a mixture with ordinary attention, of which half of each head rotates, and an MTP head."""

from collections.abc import Iterator

from blockscale.models.convert.base import Hyperparameters
from blockscale.models.convert.decoder import NORMS_BY_POSITION, Block
from blockscale.models.convert.mapping import AnyRule
from blockscale.models.convert.sparse import SparseDecoder
from blockscale.models.sparse import SparseNetwork


class Glm4MoeNetwork(SparseNetwork):
    ffn_norm = "post_attention_norm"
    has_mtp = True


class Glm4Moe(SparseDecoder):
    name = "glm4moe"
    network = Glm4MoeNetwork
    model_types = ("glm4_moe",)
    defaults = SparseDecoder.defaults | {
        "vocab_size": 151552,
        "intermediate_size": 10944,
        "moe_intermediate_size": 1408,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "n_shared_experts": 1,
        "n_routed_experts": 128,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "norm_topk_prob": True,
    }
    supports_mtp = True
    has_attention_bias = False  # on its output, whatever the others have
    block_norms = NORMS_BY_POSITION

    def hyperparameters(self) -> Hyperparameters:
        return super().hyperparameters() | {"rope.dimension_count": self.rope.rotated(self.head_size)}

    def attention(self, block: Block) -> Iterator[AnyRule]:
        yield from self.projections(block)
        if self.config.flag("attention_bias"):
            yield from self.qkv_biases(block)
        if self.config.flag("use_qk_norm"):
            yield from self.qk_norms(block)
