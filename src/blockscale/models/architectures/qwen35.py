"""Qwen3.5 and 3.6: gated delta nets, with gated full attention in every n-th layer, and an MTP head."""

from collections.abc import Iterator
from typing import ClassVar

from blockscale.models.convert.base import Hyperparameters
from blockscale.models.convert.config import Config
from blockscale.models.convert.decoder import NORMS_BY_POSITION, Block, Decoder
from blockscale.models.convert.mapping import AnyRule
from blockscale.models.convert.steps import AddOne, Exp, Regroup
from blockscale.models.network import Network, parts
from blockscale.models.ops import Activation, Cache, History, Memory, Ops, Sublayer, Value
from blockscale.models.parameters import Parameters
from blockscale.models.settings import Settings

MTP_NORMS = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head_norm": "norm"}


class Qwen35Network(Network):
    """On text, all sections of its multimodal rotation have the same position, so that is a plain one."""

    ffn_norm = "post_attention_norm"
    has_mtp = True
    delta_gate: ClassVar[Activation] = "silu"

    def __init__(self, settings: Settings, parameters: Parameters) -> None:
        super().__init__(settings, parameters)
        self.period, self.conv_taps = (
            settings.count("full_attention_interval", 4),
            self.taps("ssm.conv_kernel"),
        )
        self.key_heads, self.key_size = settings.count("ssm.group_count"), self.size("ssm.state_size")
        self.value_heads = settings.count("ssm.time_step_rank")
        self.value_size = settings.count("ssm.inner_size") // self.value_heads

    def is_linear(self, layer: int) -> bool:
        return layer < self.layers and (layer + 1) % self.period != 0

    def caches(self, layer: int) -> tuple[Cache, ...]:
        if not self.is_linear(layer):
            return super().caches(layer)
        channels = 2 * self.key_heads * self.key_size + self.value_heads * self.value_size
        return History(channels, self.conv_taps), Memory(self.value_heads, self.key_size, self.value_size)

    def token_mixer(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        return self.delta_net(ops, at, x) if self.is_linear(at.layer) else super().token_mixer(ops, at, x)

    def attend(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        heads, size = self.heads[at.layer], self.head_size
        both, k, v = self.projections(ops, at, x, 2 * heads * size, self.kv_heads[at.layer] * size)
        q, gates = parts(ops, both, size, size, heads=heads)
        return ops.gate(self.answer(ops, at, x, q, k, v), gates, "sigmoid")

    def delta_net(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        block, (history, memory), heads = at.block, at.caches, self.value_heads
        qk_size, v_size = 2 * self.key_heads * self.key_size, heads * self.value_size
        qkv, gates = self.linears(ops, at, x, "attn_qkv_gate", attn_qkv=history.channels, attn_gate=v_size)
        betas, alphas = self.linears(ops, at, x, "ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
        steps = ops.activate(
            ops.shift(alphas, self.parameters.find(f"{block}.ssm_dt.bias", heads)), "softplus"
        )
        decays = ops.weigh(steps, self.parameters.find(f"{block}.ssm_a", heads))

        qk, v = parts(
            ops, ops.convolve(qkv, self.kernel(f"{block}.ssm_conv1d", history), history), qk_size, v_size
        )
        answers = self.norm(ops, ops.scan(qk, v, decays, betas, memory), f"{block}.ssm_norm", self.value_size)
        return self.linear(ops, ops.gate(answers, gates, self.delta_gate), f"{block}.ssm_out", self.width)


class Qwen35(Decoder):
    name = "qwen35"
    network: ClassVar[type[Network]] = Qwen35Network
    model_types = ("qwen3_5", "qwen3_5_text")
    writes_safetensors = True
    defaults = Decoder.defaults | {
        "vocab_size": 248320,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }
    harmless_keys = (*Decoder.harmless_keys, "mrope_interleaved")
    reads_mlx = False  # MLX adds 1 to its norms, and turns its convolutions
    supports_mtp = True
    delta_gates: ClassVar[tuple[str, ...]] = ("swish", "silu")
    norm_steps = (AddOne(),)
    block_norms = NORMS_BY_POSITION

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        config = self.config
        self.period = self.full_attention_period(config.count("full_attention_interval"), "linear_attention")
        config.require("attn_output_gate", True)
        config.require("output_gate_type", *self.delta_gates)
        config.require("mtp_use_dedicated_embeddings", False)
        self.taps = config.count("linear_conv_kernel_dim")
        self.key_heads = config.count("linear_num_key_heads")
        self.key_size = config.count("linear_key_head_dim")
        self.value_heads = config.count("linear_num_value_heads")
        self.value_size = config.count("linear_value_head_dim")
        if self.value_heads % self.key_heads:
            raise config.invalid("linear_num_value_heads", "a multiple of linear_num_key_heads")
        if self.value_size != self.key_size:
            self.notes.append("llama.cpp cannot run a delta net whose key and value heads differ in size")

    def hyperparameters(self) -> Hyperparameters:
        rope = self.rope.settings
        sections = rope.get("mrope_section", [11, 11, 10])
        if not (isinstance(sections, list) and all(type(n) is int and 0 <= n < 2**31 for n in sections)):
            raise rope.invalid("mrope_section", "a list of counts")
        keys = super().hyperparameters() | {
            "ssm.conv_kernel": self.taps,
            "ssm.state_size": self.key_size,
            "ssm.group_count": self.key_heads,
            "ssm.time_step_rank": self.value_heads,
            "ssm.inner_size": self.value_heads * self.value_size,
            "full_attention_interval": self.period,
            "rope.dimension_count": self.rope.rotated(self.head_size),
        }
        keys["rope.dimension_sections"] = [*sections, 0, 0, 0, 0][:4]
        if self.mtp_layers:
            keys["nextn_predict_layers"] = self.mtp_layers
        return keys

    def block_rules(self, block: int) -> Iterator[AnyRule]:
        if block < self.layers:
            yield from super().block_rules(block)
            return
        yield from self.layer(Block(block, f"mtp.layers.{block - self.layers}"))
        yield from self.mtp_rules(Block(block, "mtp"))

    def mtp_rules(self, block: Block) -> Iterator[AnyRule]:
        """The checkpoint has these once; GGUF, in every MTP block."""
        yield block.weight("nextn.eh_proj", "fc", (self.width, 2 * self.width))
        for name, module in MTP_NORMS.items():
            yield block.weight(f"nextn.{name}", module, (self.width,), *self.norm_steps)

    def attention(self, block: Block) -> Iterator[AnyRule]:
        if block.index < self.layers and (block.index + 1) % self.period:
            return self.delta_net(block.inside("linear_attn"))
        return self.full_attention(block)

    def full_attention(self, block: Block) -> Iterator[AnyRule]:
        yield from self.projections(block, gated=True)
        yield from self.qk_norms(block)

    def delta_net(self, block: Block) -> Iterator[AnyRule]:
        # transformers keeps the value heads of one key head together; llama.cpp cycles through the key heads.
        groups = (self.key_heads, self.value_heads // self.key_heads)
        qk, values = 2 * self.key_heads * self.key_size, self.value_heads * self.value_size
        per_head = Regroup(*groups)
        after_qk = Regroup(*groups, self.value_size, skip=qk)

        yield block.weight("attn_qkv", "in_proj_qkv", (qk + values, self.width), after_qk)
        yield block.weight("attn_gate", "in_proj_z", (values, self.width), Regroup(*groups, self.value_size))
        yield block.weight("ssm_alpha", "in_proj_a", (self.value_heads, self.width), per_head)
        yield block.weight("ssm_beta", "in_proj_b", (self.value_heads, self.width), per_head)
        yield block.kernel("ssm_conv1d", "conv1d", qk + values, self.taps, after_qk)
        yield block.weight("ssm_norm", "norm", (self.value_size,))
        yield block.weight(
            "ssm_out", "out_proj", (self.width, values), Regroup(*groups, self.value_size, axis=1)
        )
        yield block.plain("ssm_dt.bias", "dt_bias", (self.value_heads,), per_head)
        yield block.plain("ssm_a", "A_log", (self.value_heads,), per_head, Exp(-1))
