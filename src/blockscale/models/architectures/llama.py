"""Llama 1 to 3, Mistral and Mixtral."""

from collections.abc import Iterator

from blockscale.files.lazy_array import InMemory, LazyArray
from blockscale.models.convert.base import Hyperparameters
from blockscale.models.convert.config import Config
from blockscale.models.convert.decoder import Block, Decoder
from blockscale.models.convert.mapping import AnyRule
from blockscale.models.convert.rope import llama3_divisors
from blockscale.models.convert.steps import Regroup
from blockscale.models.network import Network

DEFAULTS: dict[str, dict[str, float]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8},
    "mixtral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
}


class LlamaNetwork(Network):
    rotates_neighbours = True


class Llama(Decoder):
    name = "llama"
    network = LlamaNetwork
    model_types = tuple(DEFAULTS)
    rope_types = (*Decoder.rope_types, "llama3")

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config.over(DEFAULTS.get(str(config.get("model_type")), {})), mtp_layers)
        self.is_mixture = "num_local_experts" in self.config
        self.note_ignored_window()

    def hyperparameters(self) -> Hyperparameters:
        keys = super().hyperparameters()
        if self.is_mixture:
            keys |= self.expert_hyperparameters()
        return keys | {"vocab_size": self.vocab_size, "rope.dimension_count": self.head_size}

    def computed_tensors(self) -> dict[str, LazyArray]:
        if self.rope.get("rope_type") != "llama3":
            return {}
        return {"rope_freqs.weight": InMemory(llama3_divisors(self.rope, self.head_size))}

    def attention(self, block: Block) -> Iterator[AnyRule]:
        # transformers rotates entry j of a head with entry j + D/2; llama.cpp rotates neighbours.
        pair_up = Regroup(2, self.head_size // 2)
        optional = not self.config.get("attention_bias")
        yield from self.projections(block, pair_up)
        yield from self.qkv_biases(block, pair_up, optional=optional)
        yield block.bias("attn_output", "self_attn.o_proj", self.width, optional=optional)

    def feed_forward(self, block: Block) -> Iterator[AnyRule]:
        size = self.config.count("intermediate_size")
        if self.is_mixture:
            yield from self.routed_ffn(block, "block_sparse_moe", size, ("w1", "w3", "w2"))
            return
        yield from self.gated_ffn(block, "mlp", size)
        for part, length in (("gate", size), ("up", size), ("down", self.width)):
            yield block.bias(
                f"ffn_{part}", f"mlp.{part}_proj", length, optional=not self.config.get("mlp_bias")
            )


ARCHITECTURE = Llama
