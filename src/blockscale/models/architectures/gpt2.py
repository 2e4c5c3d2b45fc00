"""GPT-2: layer norms, learned positions, and Conv1D modules whose weights are stored transposed."""

from collections.abc import Iterator
from typing import ClassVar

from blockscale.models.convert.base import Architecture, Hyperparameters
from blockscale.models.convert.config import Config
from blockscale.models.convert.decoder import Block
from blockscale.models.convert.mapping import AnyRule, Rule
from blockscale.models.convert.steps import Transpose
from blockscale.models.network import Network
from blockscale.models.ops import NO_ROTATION, Ops, Rotation, Sublayer, Value
from blockscale.models.parameters import Parameters
from blockscale.models.settings import Settings


class Gpt2Network(Network):
    epsilon_key = "attention.layer_norm_epsilon"
    centres_norms = True

    def __init__(self, settings: Settings, parameters: Parameters) -> None:
        super().__init__(settings, parameters)
        self.max_context, self.kv_heads = self.context_length, self.heads

    def usual_rotation(self) -> Rotation:
        return NO_ROTATION

    def embed(self, ops: Ops, at: Sublayer) -> Value:
        learned = self.parameters.find("position_embd.weight", self.context_length, self.width)
        return ops.add(super().embed(ops, at), ops.embed(learned, True))

    def channel_mixer(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        hidden = ops.activate(self.linear(ops, x, f"{at.block}.ffn_up"), "gelu")
        return self.linear(ops, hidden, f"{at.block}.ffn_down", self.width)


class Gpt2(Architecture):
    name = "gpt2"
    network = Gpt2Network
    model_types = ("gpt2",)
    writes_safetensors = True
    defaults: ClassVar = {
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    }
    harmless_keys = (
        *("n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn"),
        *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"),
    )
    reads_mlx = False  # MLX turns its matrices

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        config = self.config
        # The names that other architectures use win over its own.
        self.layers = config.count("num_hidden_layers", config.count("n_layer"))
        self.vocab_size = config.count("vocab_size")
        self.context = config.count("max_position_embeddings", config.count("n_positions"))
        self.width = config.count("hidden_size", config.count("n_embd"))
        self.heads = config.count("num_attention_heads", config.count("n_head"))
        self.ffn_size = config.count("n_inner", 4 * self.width)
        if self.width % self.heads:
            raise config.invalid("n_head", f"a divisor of the width, {self.width}")
        config.require("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu")
        config.require("scale_attn_weights", True)
        config.require("scale_attn_by_inverse_layer_idx", False)

    def hyperparameters(self) -> Hyperparameters:
        return {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn_size,
            "attention.head_count": self.heads,
            "attention.layer_norm_epsilon": self.config.real("layer_norm_epsilon"),
        }

    def outer_rules(self) -> Iterator[AnyRule]:
        table = (self.vocab_size, self.width)
        yield Rule("token_embd.weight", "transformer.wte.weight", table)
        yield Rule("position_embd.weight", "transformer.wpe.weight", (self.context, self.width))
        yield Rule("output_norm.weight", "transformer.ln_f.weight", (self.width,))
        yield Rule("output_norm.bias", "transformer.ln_f.bias", (self.width,))
        yield Rule("output.weight", "lm_head.weight", table, optional=self.is_tied)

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
