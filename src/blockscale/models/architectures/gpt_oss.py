"""gpt-oss: attention with sinks, biases everywhere, and experts with a clamped gate that come in MXFP4."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from blockscale.files.lazy_array import InBlocks, LazyArray, Reshaped
from blockscale.files.safetensors.mxfp4 import Mxfp4Blocks
from blockscale.formats import MXFP4
from blockscale.models.convert.base import Hyperparameters
from blockscale.models.convert.config import Config
from blockscale.models.convert.decoder import NORMS_BY_POSITION, Block, Decoder
from blockscale.models.convert.mapping import AnyRule, CheckpointWeights, Either
from blockscale.models.convert.steps import Pick, Transpose
from blockscale.models.network import Network
from blockscale.models.ops import Ops, Parameter, Rotation, Sublayer, Value
from blockscale.models.parameters import Parameters
from blockscale.models.settings import Settings

_PERIOD, _LIMIT, _STEEPNESS = 2, 7.0, 1.702


class GptOssNetwork(Network):
    ffn_norm = "post_attention_norm"
    yarn_keys = ("truncate",)

    def __init__(self, settings: Settings, parameters: Parameters) -> None:
        super().__init__(settings, parameters)
        self.window, self.is_sliding = (
            settings.count("attention.sliding_window"),
            self.sliding_layers(_PERIOD),
        )
        if settings.peek("rope.freq_base_swa") not in (None, settings.peek("rope.freq_base")):
            raise settings.invalid("rope.freq_base_swa", "the same as rope.freq_base")

    def attention_options(self, at: Sublayer) -> tuple[Rotation, float, int | None]:
        return self.rotation, self.head_size**-0.5, self.window if self.is_sliding[at.layer] else None

    def sinks(self, at: Sublayer) -> Parameter:
        return self.parameters.find(f"{at.block}.attn_sinks.weight", self.heads[at.layer])

    def gated(self, ops: Ops, at: Sublayer, x: Value, gates: Value, suffix: str) -> Value:
        """(x + 1) g sigmoid(a g), which is (x + 1) silu(a g) / a."""
        gates = ops.scale(ops.clamp(gates, -math.inf, _LIMIT), _STEEPNESS)
        return ops.scale(ops.gate(ops.clamp(x, -_LIMIT, _LIMIT, 1.0), gates, "silu"), 1 / _STEEPNESS)


@dataclass(frozen=True)
class _Packed:
    """Experts in MXFP4, which keep their codes and scales."""

    source: str
    shape: tuple[int, int, int]
    rows: range

    @property
    def sources(self) -> dict[str, tuple[int, ...]]:
        blocks = (*self.shape[:2], self.shape[2] // MXFP4.block_size)
        return {f"{self.source}_blocks": (*blocks, MXFP4.block_size // 2), f"{self.source}_scales": blocks}

    def to_gguf(self, weights: CheckpointWeights) -> LazyArray:
        codes, scales = (weights.take(name, shape, "uint8") for name, shape in self.sources.items())
        codes, pick = Reshaped(codes, (*self.shape[:2], self.shape[2] // 2)), Pick(self.rows, self.shape[1])
        return InBlocks(Mxfp4Blocks(pick.apply(codes), pick.apply(scales)), MXFP4)


class GptOss(Decoder):
    name = "gpt-oss"
    network = GptOssNetwork
    model_types = ("gpt_oss",)
    defaults = Decoder.defaults | {
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "attention_bias": True,
        "rope_theta": 150000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    }
    harmless_keys = (*Decoder.harmless_keys, "experts_per_token", "initial_context_length")
    expert_keys = ("num_experts", "num_local_experts")
    reads_mlx = False  # MLX splits its experts' matrices
    loads_attention_bias = True
    block_norms = NORMS_BY_POSITION

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        for key, value in {
            "swiglu_limit": _LIMIT,
            "swiglu_alpha": _STEEPNESS,
            "attention_bias": True,
        }.items():
            self.config.require(key, value)
        self.expert_size = self.config.count("intermediate_size")
        self.warn_if_tied()

    def hyperparameters(self) -> Hyperparameters:
        self.config.require("is_causal", True)
        keys = super().hyperparameters() | self.expert_hyperparameters()
        keys["attention.sliding_window"] = self.config.count("sliding_window")
        usual = [layer % _PERIOD == 0 for layer in range(self.layers)]
        if (is_sliding := self.sliding_layers(usual.__getitem__)) != usual:
            keys["attention.sliding_window_pattern"] = is_sliding
            self.warnings.append("only a recent llama.cpp obeys these layer_types; the forks alternate them")
        return keys | {"expert_feed_forward_length": self.expert_size}

    def attention(self, block: Block) -> Iterator[AnyRule]:
        yield from self.projections(block)
        yield block.plain("attn_sinks.weight", "self_attn.sinks", (self.heads,))

    def feed_forward(self, block: Block) -> Iterator[AnyRule]:
        yield block.weight("ffn_gate_inp", "mlp.router", (self.experts, self.width))
        yield block.bias("ffn_gate_inp", "mlp.router", self.experts)
        size, block = self.expert_size, block.inside("mlp.experts")
        for part, source, rows, columns in (
            ("gate", "gate_up_proj", range(0, 2 * size, 2), self.width),
            ("up", "gate_up_proj", range(1, 2 * size, 2), self.width),
            ("down", "down_proj", range(self.width), size),
        ):
            name, pick = f"ffn_{part}_exps", Pick(rows, rows.stop, axis=-1)
            floats = block.plain(
                f"{name}.weight", source, (self.experts, columns, rows.stop), pick, Transpose()
            )
            yield Either(floats, _Packed(floats.source, (self.experts, rows.stop, columns), rows))
            yield block.plain(f"{name}.bias", f"{source}_bias", (self.experts, rows.stop), pick)
