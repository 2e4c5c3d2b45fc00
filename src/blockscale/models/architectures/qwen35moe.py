"""Qwen3.5 with routed experts, and one shared expert behind a gate of its own."""

from collections.abc import Iterator

from blockscale.models.architectures.qwen35 import Qwen35, Qwen35Network
from blockscale.models.convert.base import Hyperparameters
from blockscale.models.convert.config import Config
from blockscale.models.convert.decoder import Block
from blockscale.models.convert.mapping import AnyRule
from blockscale.models.ops import Ops, Sublayer, Value


class Qwen35MoeNetwork(Qwen35Network):
    has_shared_expert = True

    def shared_expert(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        shared = super().shared_expert(ops, at, x)
        return ops.gate(shared, self.linear(ops, x, f"{at.block}.ffn_gate_inp_shexp", 1), "sigmoid")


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
