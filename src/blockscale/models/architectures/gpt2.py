"""GPT-2: layer norms, learned positions, and Conv1D modules whose weights are stored transposed."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from blockscale.models.architecture import Architecture, Hyperparameters
from blockscale.models.convert.config import Config
from blockscale.models.convert.mapping import AnyRule, Rule
from blockscale.models.convert.steps import Transpose
from blockscale.models.decoder import Block
from blockscale.models.forward.graph import Graph
from blockscale.models.forward.layers import combine, linear, normalize
from blockscale.models.forward.mixers import NO_ROTATION, Rotation, attend
from blockscale.models.forward.network import Network
from blockscale.models.forward.settings import Settings
from blockscale.models.forward.weights import Weights


class Gpt2Network(Network):
    epsilon_key = "attention.layer_norm_epsilon"

    def __init__(self, settings: Settings, weights: Weights) -> None:
        super().__init__(settings, weights)
        self.max_context = self.context_length

    def scaled_rotation(self) -> Rotation:
        return NO_ROTATION

    def embed(self, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
        learned = self.weights.array("position_embd.weight", self.context_length, self.width)
        return super().embed(tokens, positions) + learned[positions]

    def norm(self, g: Graph, x: np.ndarray, name: str) -> np.ndarray:
        weight, bias = (self.weights.array(f"{name}.{part}", self.width) for part in ("weight", "bias"))
        return normalize(g, x, self.epsilon, weight, bias, "layer_norm")

    def attention(self, g: Graph, index: int, x: np.ndarray) -> np.ndarray:
        qkv = linear(g, x, f"blk.{index}.attn_qkv", 3 * self.heads * self.head_size)
        q, k, v = qkv.reshape(g.tokens, 3, self.heads, self.head_size).swapaxes(0, 1)
        return attend(g, f"blk.{index}", q, k, v, self.rotation)

    def feed_forward(self, g: Graph, block: str, x: np.ndarray, onto: np.ndarray) -> None:
        hidden = linear(g, x, f"{block}.ffn_up")
        linear(g, combine(g, "gelu", hidden, hidden), f"{block}.ffn_down", onto=onto)


class Gpt2(Architecture):
    name = "gpt2"
    network = Gpt2Network
    model_types = ("gpt2",)
    defaults: ClassVar = {"vocab_size": 50257, "layer_norm_epsilon": 1e-5}

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        self.layers = config.count("n_layer")
        self.vocab_size = self.config.count("vocab_size")
        self.context = config.count("n_positions", config.get("n_ctx", 1024))
        self.width = config.count("n_embd")
        self.ffn_size = config.count("n_inner", 4 * self.width)
        config.require("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu")
        config.require("scale_attn_weights", True)
        config.require("scale_attn_by_inverse_layer_idx", False)

    def hyperparameters(self) -> Hyperparameters:
        return {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn_size,
            "attention.head_count": self.config.count("n_head"),
            "attention.layer_norm_epsilon": self.config.real("layer_norm_epsilon"),
        }

    def outer_rules(self) -> Iterator[AnyRule]:
        table = (self.vocab_size, self.width)
        yield Rule("token_embd.weight", "transformer.wte.weight", table)
        yield Rule("position_embd.weight", "transformer.wpe.weight", (self.context, self.width))
        yield Rule("output_norm.weight", "transformer.ln_f.weight", (self.width,))
        yield Rule("output_norm.bias", "transformer.ln_f.bias", (self.width,))
        yield Rule("output.weight", "lm_head.weight", table, optional=self.may_be_tied)

    def block_rules(self, block: int) -> Iterator[AnyRule]:
        names = Block(block, f"transformer.h.{block}")
        for name, module in (("attn_norm", "ln_1"), ("ffn_norm", "ln_2")):
            yield names.weight(name, module, (self.width,))
            yield names.bias(name, module, self.width)
        for name, module, inputs, outputs in (
            ("attn_qkv", "attn.c_attn", self.width, 3 * self.width),
            ("attn_output", "attn.c_proj", self.width, self.width),
            ("ffn_up", "mlp.c_fc", self.width, self.ffn_size),
            ("ffn_down", "mlp.c_proj", self.ffn_size, self.width),
        ):
            yield names.weight(name, module, (inputs, outputs), Transpose())
            yield names.bias(name, module, outputs)


ARCHITECTURE = Gpt2
