"""Qwen 1.5, 2 and 2.5: the common decoder with biases on Q, K and V."""

from collections.abc import Iterator

from blockscale.models.convert.config import Config
from blockscale.models.convert.decoder import Block, Decoder
from blockscale.models.convert.mapping import AnyRule


class Qwen2(Decoder):
    name = "qwen2"
    model_types = ("qwen2",)

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        if config.get("use_sliding_window"):
            self.note_ignored_window()

    def attention(self, block: Block) -> Iterator[AnyRule]:
        yield from self.projections(block)
        yield from self.qkv_biases(block)


ARCHITECTURE = Qwen2
