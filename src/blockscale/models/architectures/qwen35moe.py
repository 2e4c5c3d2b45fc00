"""Qwen3.5 with routed experts, and one shared expert behind a gate of its own."""

from collections.abc import Iterator

from blockscale.models.architectures.qwen35 import Qwen35, Qwen35Network
from blockscale.models.convert.base import Hyperparameters
from blockscale.models.convert.config import Config
from blockscale.models.convert.decoder import Block
from blockscale.models.convert.mapping import AnyRule
from blockscale.models.ops import Ops, Sublayer, Value


class Qwen35MoeNetwork(Qwen35Network):
    def feed_forward(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        normed = self.norm(ops, x, f"{at.block}.{self.ffn_norm}")
        x = ops.add(x, self.mixture(ops, at, normed))
        shared = self.gated_ffn(ops, at, normed, suffix="_shexp")
        gate = self.linear(ops, normed, f"{at.block}.ffn_gate_inp_shexp", 1)
        return ops.add(x, ops.gate(shared, gate, "sigmoid"))


class Qwen35Moe(Qwen35):
    name = "qwen35moe"
    network = Qwen35MoeNetwork
    model_types = ("qwen3_5_moe", "qwen3_5_moe_text")
    defaults = Qwen35.defaults | {
        "hidden_size": 2048,
        "intermediate_size": None,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    }
    expert_keys = ("num_experts",)

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        self.expert_size = self.config.count("moe_intermediate_size")
        self.shared_size = self.config.count("shared_expert_intermediate_size")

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
