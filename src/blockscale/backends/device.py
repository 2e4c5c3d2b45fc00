"""What a back end gives to the code above it, which is written once for all of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from blockscale.array_api import Array
from blockscale.executor import Executor
from blockscale.files.model import LazyTensor, Model
from blockscale.formats import BlockFormat
from blockscale.kernels.codec import decode_rows
from blockscale.models.blocks import scale_name
from blockscale.models.ops import Parameter
from blockscale.models.parameters import Parameters
from blockscale.models.tracer import Trace
from blockscale.progress import Observer

INSTALL_TORCH = "install the build for your GPU from https://pytorch.org/get-started/locally/"

Outcome = TypeVar("Outcome")
# Takes weights, carried, feedback, costs and units, and fills errors, levels, parameters and losses.
# kernels/feedback/kernel.py describes them.
PanelRounder = Callable[..., None]


class Weights(Parameters, ABC):
    """A model's tensors, loaded when a pass first asks for them, and checked then."""

    may_be_rough = False  # whether products may keep only 8 bits of their operands, which does for sampling

    @abstractmethod
    def matrix(self, parameter: Parameter) -> object: ...

    def load(self, matrices: Sequence[Parameter], observer: Observer) -> None:
        """Many at once. Progress is in the source's bytes."""
        for matrix in matrices:
            self.matrix(matrix)
            observer.advanced(self.tensors[matrix.name].nbytes)

    @abstractmethod
    def replace(self, tensor: LazyTensor) -> None:
        """For passes that are recorded from now on."""

    @abstractmethod
    def unload(self) -> None: ...

    def tensor_scales(self, matrix: Parameter) -> Parameter | None:
        """A factor for each expert's product. A router has none: under that name, it has a vector."""
        if matrix.name.endswith("ffn_gate_inp.weight"):
            return None
        return self.optional(scale_name(matrix.name), (1, *matrix.shape)[-3])

    def read_rows(self, name: str, wanted: np.ndarray) -> np.ndarray:
        """As float32, from the source."""
        tensor = self.tensors[name]
        distinct, order = np.unique(wanted, return_inverse=True)
        rows = np.concatenate([tensor.read(row, row + 1) for row in distinct.tolist()])
        values = decode_rows(rows, tensor.format)
        is_invalid = isinstance(tensor.format, BlockFormat) and tensor.format.invalid_blocks(rows).any()
        if is_invalid or not np.isfinite(values).all():
            raise self._damaged(tensor)
        return values[order]


class Pass(Protocol):
    """Consecutive traces, for tokens that come in runs, each with rising positions in one sequence."""

    def __call__(self, *streams: Array, ids: Any = 0, sequences: Any = 0, positions: Any = 0) -> list[Any]:
        """The last trace's outputs, which the next call may overwrite. A value is [tokens, width].

        A routing has `by_expert(value)`, which gives each expert that has tokens, and its rows.
        """


class Algebra(Protocol):
    """The arithmetic that the array API lacks, or that has to be done in a certain way. All is float32."""

    def alone(self) -> "Algebra":
        """For one of many tasks that run side by side."""

    def narrowed(self, x: Array) -> Array:
        """As an operand of `product`, perhaps in fewer bits."""

    def product(self, a: Array, b: Array) -> Array: ...

    def transposed_product(self, a: Array, b: Array) -> Array:
        """aᵀ b."""

    def cholesky(self, matrix: Array) -> Array:
        """U of UᵀU. It may use up the matrix."""

    def solve(self, upper: Array, right: Array) -> Array:
        """(UᵀU)⁻¹ right. It may use up `right`."""

    def row_squares(self, x: Array) -> np.ndarray: ...

    def column_squares(self, x: Array, weights: np.ndarray | None = None) -> np.ndarray:
        """Each row counts by its weight."""

    def row_sums(self, x: Array) -> np.ndarray: ...

    def log_softmax(self, logits: Array) -> Array: ...

    def decode(self, data: Array, fmt: BlockFormat) -> Array: ...

    def panel_rounder(self, fmt: BlockFormat) -> PanelRounder: ...


class Limits(Protocol):
    """How much to do at once."""

    @property
    def pass_bytes(self) -> int:
        """Of hidden states. A longer text takes several passes over the model."""

    @property
    def moment_bytes(self) -> int:
        """Of experts' second moments. More experts take several passes over the text."""

    @property
    def logits(self) -> int: ...

    def tokens(self, trace: Trace, length: int) -> tuple[int, int]:
        """In a batch: chunks of this length, and positions of each."""

    def rows_to_round(self, columns: int) -> int: ...

    def sequences(self, traces: Sequence[Trace], context: int) -> int:
        """Whose caches can be held."""

    def require(self, size: int) -> None:
        """Refuse work that needs so many bytes however small its batches, if there are fewer."""


class Device(Protocol):
    @property
    def name(self) -> str:
        """As `--device` takes it."""

    @property
    def threads(self) -> int: ...

    @property
    def algebra(self) -> Algebra: ...

    @property
    def limits(self) -> Limits: ...

    def weights(self, model: Model) -> Weights: ...

    def caches(self, traces: Sequence[Trace], sequences: int, context: int) -> Any:
        """Its `arrays` has a list for each cache that the traces declare."""

    def record(self, traces: Sequence[Trace], weights: Any, caches: Any, tokens: int, run: int) -> Pass: ...

    def put(self, x: Array) -> Array:
        """On the device. It may share the memory of `x`."""

    def stream(self, shape: tuple[int, ...]) -> Array:
        """Room for float32 hidden states, which may be off the device if they are many."""

    def floats(self, tensor: LazyTensor, start: int, stop: int) -> Array:
        """Rows as float32, in new memory on the device."""

    def workers(self, usual: Executor) -> Executor:
        """Where tasks on the device's arrays can run."""

    def persist(self, work: Callable[[], Outcome]) -> Outcome:
        """All use of the device is inside this. If memory runs out, the limits are halved and `work` is
        called again, so it must go on from what it has saved."""
