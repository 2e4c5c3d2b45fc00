"""What a model's sublayers remember of each sequence. A chunk that is run in one piece needs none of it."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from blockscale.models.ops import BlockKeys, Cache, History, KeyValues, Memory, Rotation
from blockscale.models.tracer import Trace


class Caches:
    def __init__(self, traces: Sequence[Trace], sequences: int, context: int, device: torch.device) -> None:
        self._traces, self._sequences, self.context, self._device = traces, sequences, context, device
        self._turns: dict[Rotation, torch.Tensor] = {}

    @cached_property
    def arrays(self) -> dict[Cache, list[torch.Tensor]]:
        return {
            cache: [
                torch.zeros(self._sequences, *shape, dtype=dtype, device=self._device) for dtype, shape in own
            ]
            for cache, own in _layouts(self._traces, self.context).items()
        }

    def turns(self, rotation: Rotation) -> torch.Tensor:
        """[cosines and sines, position, pair]. The angles of late positions need float64."""
        if rotation not in self._turns:
            angles = np.arange(self.context)[:, None] * rotation.frequencies
            table = rotation.gain * np.stack([np.cos(angles), np.sin(angles)])
            self._turns[rotation] = torch.from_numpy(table.astype(np.float32)).to(self._device)
        return self._turns[rotation]


def bytes_of(traces: Sequence[Trace], context: int) -> int:
    """For one sequence."""
    layouts = _layouts(traces, context).values()
    return sum(dtype.itemsize * math.prod(shape) for own in layouts for dtype, shape in own)


def _layouts(traces: Sequence[Trace], context: int) -> dict[Cache, list[tuple[torch.dtype, tuple[int, ...]]]]:
    def layout(cache: Cache) -> list[tuple[torch.dtype, tuple[int, ...]]]:
        match cache:
            case KeyValues(heads, key_size, value_size):
                return [(torch.float16, (context, heads, size)) for size in (key_size, value_size)]
            case History(channels):
                return [(torch.float32, (cache.length, channels))]
            case BlockKeys(size, block):
                return [(torch.float32, (context // block, size))]
            case Memory(heads, key_size, value_size):
                return [(torch.float32, (heads, key_size, value_size))]

    return {cache: layout(cache) for trace in traces for cache in trace.sublayer.caches}
