"""The compiled kernels as a Device. Its limits are fixed, so its results are the same on every machine."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from blockscale.backends.cpu.caches import Caches
from blockscale.backends.cpu.passes import Pass
from blockscale.backends.cpu.weights import PackedWeights
from blockscale.backends.device import Algebra, Outcome
from blockscale.backends.tensors import read_floats
from blockscale.executor import Executor
from blockscale.files.model import LazyTensor, Model
from blockscale.models.tracer import Trace


class _Limits:
    pass_bytes, moment_bytes, logits = 2**28, 2**29, 2**22

    def tokens(self, trace: Trace, length: int) -> tuple[int, int]:
        return 1, 512

    def rows_to_round(self, columns: int) -> int:
        return 192

    def sequences(self, traces: Sequence[Trace], context: int) -> int:
        return sys.maxsize

    def require(self, size: int) -> None:
        pass


@dataclass(frozen=True)
class Cpu:
    threads: int

    name, limits = "cpu", _Limits()

    @property
    def algebra(self) -> Algebra:
        from blockscale.backends.cpu.algebra import (
            CpuAlgebra,  # SciPy and ml_dtypes would delay a first token
        )

        return CpuAlgebra(self.threads)

    def weights(self, model: Model) -> PackedWeights:
        return PackedWeights(model, self.threads)

    def caches(self, traces: Sequence[Trace], sequences: int, context: int) -> Caches:
        return Caches(traces, sequences, context)

    def record(
        self, traces: Sequence[Trace], weights: PackedWeights, caches: Caches, tokens: int, run: int
    ) -> Pass:
        return Pass(traces, weights, caches, tokens, run)

    def put(self, x: np.ndarray) -> np.ndarray:
        return x

    def stream(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.empty(shape, np.float32)

    def floats(self, tensor: LazyTensor, start: int, stop: int) -> np.ndarray:
        return read_floats(tensor, start, stop)

    def workers(self, usual: Executor) -> Executor:
        return usual

    def persist(self, work: Callable[[], Outcome]) -> Outcome:
        return work()
