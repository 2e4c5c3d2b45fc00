"""A model's tensors by name, checked against the shapes that its settings call for."""

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.model import LazyTensor, Model
from blockscale.kernels.codec import decode_rows
from blockscale.models.ops import Parameter


class Parameters:
    def __init__(self, model: Model) -> None:
        self.tensors = {tensor.name: tensor for tensor in model.tensors}
        self.source = model.files[0] if model.files else model.name
        self.found: set[str] = set()  # the names that `find` has given out

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def rows(self, name: str) -> int:
        """Of one matrix."""
        return (1, 1, *self._tensor(name).shape)[-2]

    def find(self, name: str, *shape: int) -> Parameter:
        tensor = self._tensor(name)
        found, wanted = ([size for size in sizes if size != 1] for sizes in (tensor.shape, shape))
        if found != wanted or 0 in shape or (len(shape) > 1 and tensor.columns != shape[-1]):
            raise BlockscaleError(
                f"{self.source}: {name} has shape {list(tensor.shape)}, but the model's settings call for "
                f"{list(shape)}; convert the original model again"
            )
        self.found.add(name)
        return Parameter(name, shape)

    def vector(self, name: str, size: int, runs: int) -> Parameter:
        """One that may also be stored as a row for each of its runs."""
        is_flat = len(self._tensor(name).shape) == 1
        return self.find(name, *((size,) if is_flat else (runs, size // runs)))._replace(shape=(size,))

    def optional(self, name: str, *shape: int) -> Parameter | None:
        return self.find(name, *shape) if name in self else None

    def read(self, parameter: Parameter) -> np.ndarray:
        """A small tensor, whole, as float32."""
        tensor = self.tensors[parameter.name]
        values = decode_rows(tensor.read(0, tensor.rows), tensor.format)
        if not np.isfinite(values).all():
            raise self._damaged(tensor)
        return values.reshape(parameter.shape)

    def _tensor(self, name: str) -> LazyTensor:
        if name not in self.tensors:
            raise BlockscaleError(
                f"{self.source} has no tensor {name}, so it cannot run; give a complete model"
            )
        return self.tensors[name]

    def _damaged(self, tensor: LazyTensor) -> BlockscaleError:
        return BlockscaleError(
            f"{self.source}: {tensor.name} holds NaN, Inf or invalid {tensor.format.label} blocks; "
            "download or quantize the model again"
        )
