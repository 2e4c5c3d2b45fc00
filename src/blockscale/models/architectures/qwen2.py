"""Qwen 1.5, 2 and 2.5: the common decoder with biases on Q, K and V."""

from collections.abc import Iterator

from blockscale.models.convert.config import Config
from blockscale.models.convert.decoder import Block, Decoder
from blockscale.models.convert.mapping import AnyRule


class WindowedQwen(Decoder):
    """What Qwen2 shares with Qwen3."""

    defaults = Decoder.defaults | {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    harmless_keys = (
        *Decoder.harmless_keys,
        "sliding_window",
        "max_window_layers",
    )  # without use_sliding_window

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        if self.config.flag("use_sliding_window") and self.has_sliding_layers():
            self.note_ignored_window()

    def has_sliding_layers(self) -> bool:
        if "layer_types" in self.config:
            return "sliding_attention" in str(self.config.get("layer_types"))
        return self.config.count("max_window_layers", least=0) < self.layers


class Qwen2(WindowedQwen):
    name = "qwen2"
    model_types = ("qwen2",)
    writes_safetensors = True
    harmless_keys = (*WindowedQwen.harmless_keys, "attention_bias")
    has_attention_bias = False  # its output has none, and the others always have

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        if self.heads * self.head_size != self.width:
            self.warnings.append(
                "llama.cpp does not load a qwen2 with a head_dim of its own; blockscale runs the output"
            )

    def attention(self, block: Block) -> Iterator[AnyRule]:
        yield from self.projections(block)
        yield from self.qkv_biases(block)
