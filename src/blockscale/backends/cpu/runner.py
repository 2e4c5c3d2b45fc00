"""A model on the CPU, with no weight loaded until a pass needs it."""

from collections.abc import Sequence

import numpy as np

from blockscale.backends.cpu.caches import Caches
from blockscale.backends.cpu.passes import Pass
from blockscale.backends.cpu.weights import Weights
from blockscale.files.model import Model
from blockscale.models.architecture import network_for
from blockscale.models.structure import Structure
from blockscale.models.tracer import Trace
from blockscale.simd.threads import thread_count


class Runner:
    def __init__(self, model: Model, threads: int | None = None) -> None:
        self.model, self.threads, self.network = model, thread_count(threads), network_for(model)
        self.structure, self.weights = Structure(self.network), Weights(model, self.threads)

    def record(self, traces: Sequence[Trace], caches: Caches, tokens: int, run: int) -> Pass:
        return Pass(traces, self.weights, caches, tokens, run)

    def record_head(self, tokens: int) -> Pass:
        return self.record([self.structure.to_logits], Caches((), 0, 0), tokens, tokens)

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        """[tokens, vocabulary], in new memory. Safe from several threads."""
        hidden = hidden.reshape(-1, *self.structure.to_logits.inputs[0].shape)
        if not len(hidden):
            return np.empty((0, self.network.vocabulary_size), np.float32)
        return self.record_head(len(hidden))(hidden)[0]
