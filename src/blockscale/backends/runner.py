"""A model on a device, with no weight loaded until a pass needs it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blockscale.array_api import Array
from blockscale.backends.device import Device, Pass
from blockscale.files.model import Model
from blockscale.models.architecture import network_for
from blockscale.models.structure import Structure
from blockscale.models.tracer import Trace


class Runner:
    def __init__(self, model: Model, device: Device) -> None:
        self.model, self.device, self.network = model, device, network_for(model)
        self.structure, self.weights = Structure(self.network), device.weights(model)

    def record(self, traces: Sequence[Trace], caches: Any, tokens: int, run: int) -> Pass:
        return self.device.record(traces, self.weights, caches, tokens, run)

    def record_head(self, tokens: int) -> Pass:
        return self.record([self.structure.to_logits], self.device.caches((), 0, 0), tokens, tokens)

    def logits(self, hidden: Array) -> Array:
        """[tokens, vocabulary], in new memory. Safe from several threads."""
        hidden = hidden.reshape(-1, *self.structure.to_logits.inputs[0].shape)
        if not len(hidden):
            return np.empty((0, self.network.vocabulary_size), np.float32)
        return self.record_head(len(hidden))(self.device.put(hidden))[0]
