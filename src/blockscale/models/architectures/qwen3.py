"""Qwen3: Qwen2 with norms on each head's query and key in place of the biases."""

from collections.abc import Iterator

from blockscale.models.architectures.qwen2 import WindowedQwen
from blockscale.models.convert.decoder import Block
from blockscale.models.convert.mapping import AnyRule


class Qwen3(WindowedQwen):
    name = "qwen3"
    model_types = ("qwen3",)
    writes_safetensors = True
    defaults = WindowedQwen.defaults | {"head_dim": 128}

    def attention(self, block: Block) -> Iterator[AnyRule]:
        yield from self.projections(block)
        yield from self.qk_norms(block)
