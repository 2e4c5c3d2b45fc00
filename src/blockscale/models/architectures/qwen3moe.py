"""Qwen3 with routed experts in every layer."""

from collections.abc import Iterator

from blockscale.models.architectures.qwen3 import Qwen3
from blockscale.models.convert.base import Hyperparameters
from blockscale.models.convert.config import Config
from blockscale.models.convert.decoder import Block, Decoder
from blockscale.models.convert.mapping import AnyRule


class Qwen3Moe(Qwen3):
    name = "qwen3moe"
    model_types = ("qwen3_moe",)
    defaults = Decoder.defaults

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        self.expert_size = config.count("moe_intermediate_size")
        config.require("decoder_sparse_step", 1)
        config.require("mlp_only_layers", [])
        if not config.get("norm_topk_prob"):
            self.notes.append(
                "norm_topk_prob is off, but llama.cpp normalizes the router's weights: results differ"
            )

    def hyperparameters(self) -> Hyperparameters:
        keys = super().hyperparameters() | self.expert_hyperparameters()
        return keys | {"expert_feed_forward_length": self.expert_size}

    def feed_forward(self, block: Block) -> Iterator[AnyRule]:
        return self.routed_ffn(block, "mlp", self.expert_size)


ARCHITECTURE = Qwen3Moe
