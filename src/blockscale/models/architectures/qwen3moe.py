"""Qwen3 with routed experts in every layer."""

from collections.abc import Iterator

from blockscale.models.architectures.qwen2 import WindowedQwen
from blockscale.models.architectures.qwen3 import Qwen3
from blockscale.models.convert.base import Hyperparameters
from blockscale.models.convert.config import Config
from blockscale.models.convert.decoder import Block
from blockscale.models.convert.mapping import AnyRule


class Qwen3Moe(Qwen3):
    name = "qwen3moe"
    model_types = ("qwen3_moe",)
    defaults = WindowedQwen.defaults | {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    }

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        self.expert_size = self.config.count("moe_intermediate_size")
        config.require("use_qk_norm", True)
        config.require("decoder_sparse_step", 1)
        config.require("mlp_only_layers", [])

    def has_sliding_layers(self) -> bool:
        return True

    def hyperparameters(self) -> Hyperparameters:
        if (
            not self.config.flag("norm_topk_prob")
            and self.config.count("num_experts_per_tok") != self.experts
        ):
            raise self.config.invalid("norm_topk_prob", "true, since llama.cpp always normalizes the router")
        keys = super().hyperparameters() | self.expert_hyperparameters()
        return keys | {"expert_feed_forward_length": self.expert_size}

    def feed_forward(self, block: Block) -> Iterator[AnyRule]:
        return self.routed_ffn(block, "mlp", self.expert_size)
