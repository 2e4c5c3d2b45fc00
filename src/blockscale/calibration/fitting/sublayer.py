"""One half of a block, as calibration sees it: a norm, the matrices that read it, and those that follow."""

from dataclasses import dataclass

import numpy as np

from blockscale.models.forward.graph import Graph
from blockscale.models.forward.network import Network

_ENTRIES = (
    ("attn_q", "attn_k", "attn_v", "attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta"),
    tuple(f"ffn_{name}{suffix}" for name in ("gate", "up", "gate_inp") for suffix in ("", "_shexp", "_exps")),
)
_EXITS = ("attn_output", "ssm_out"), ("ffn_down", "ffn_down_shexp", "ffn_down_exps")


@dataclass(frozen=True)
class Sublayer:
    network: Network
    index: int
    half: int

    @property
    def norm(self) -> str:
        return self.network.input_norm(self.index, self.half)

    @property
    def entries(self) -> list[str]:
        return self._present(_ENTRIES[self.half])

    @property
    def exits(self) -> list[str]:
        return self._present(_EXITS[self.half])

    @property
    def exit_adds_directly(self) -> bool:
        """Is one matrix's product the whole update of the residual stream?"""
        return not self.network.norms_updates and not (self.half and self.network.experts)

    def record(self, g: Graph, x: np.ndarray) -> np.ndarray:
        self.network.sublayer(g, self.index, self.half, x)
        return x

    def record_norm(self, g: Graph, x: np.ndarray) -> np.ndarray:
        return self.network.norm(g, x, self.norm)

    def _present(self, kinds: tuple[str, ...]) -> list[str]:
        return [name for kind in kinds if (name := f"blk.{self.index}.{kind}.weight") in self.network.weights]


def is_routed(name: str) -> bool:
    return name.endswith("_exps.weight")
