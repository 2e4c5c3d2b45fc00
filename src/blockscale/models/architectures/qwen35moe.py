"""Qwen3.5 with routed experts, and one shared expert behind a gate of its own."""

from collections.abc import Iterator

import numpy as np

from blockscale.models.architecture import Hyperparameters
from blockscale.models.architectures.qwen35 import Qwen35, Qwen35Network
from blockscale.models.convert.config import Config
from blockscale.models.convert.mapping import AnyRule
from blockscale.models.decoder import Block
from blockscale.models.forward.graph import Graph
from blockscale.models.forward.layers import combine, gated_ffn, linear


class Qwen35MoeNetwork(Qwen35Network):
    def feed_forward(self, g: Graph, block: str, x: np.ndarray, onto: np.ndarray) -> None:
        super().feed_forward(g, block, x, onto)
        shared = gated_ffn(g, x, block, "silu_gate", suffix="_shexp")
        combine(g, "sigmoid_gate", shared, linear(g, x, f"{block}.ffn_gate_inp_shexp", 1))
        combine(g, "add", onto, shared)


class Qwen35Moe(Qwen35):
    name = "qwen35moe"
    network = Qwen35MoeNetwork
    model_types = ("qwen3_5_moe", "qwen3_5_moe_text")

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        self.expert_size = config.count("moe_intermediate_size")
        self.shared_size = config.count("shared_expert_intermediate_size")

    def hyperparameters(self) -> Hyperparameters:
        return {
            **super().hyperparameters(),
            **self.expert_hyperparameters(),
            "expert_feed_forward_length": self.expert_size,
            "expert_shared_feed_forward_length": self.shared_size,
        }

    def feed_forward(self, block: Block) -> Iterator[AnyRule]:
        yield from self.routed_ffn(block, "mlp", self.expert_size)
        yield from self.gated_ffn(block, "mlp.shared_expert", self.shared_size, "_shexp")
        yield block.weight("ffn_gate_inp_shexp", "mlp.shared_expert_gate", (1, self.width))


ARCHITECTURE = Qwen35Moe
