"""A model's tensors for the Ops: as float32 on the device, and with gradients on request."""

from collections.abc import Iterator

import numpy as np
import torch

from blockscale.array_api import beside
from blockscale.backends.device import Weights
from blockscale.backends.torch.kernels import Kernels
from blockscale.backends.torch.memory import Shares
from blockscale.backends.torch.shelf import DamagedTensorError, Shelf
from blockscale.files.model import LazyTensor, Model
from blockscale.models.ops import Parameter


class TorchWeights(Weights):
    def __init__(
        self, model: Model, device: torch.device, shelf: Shelf, shares: Shares, kernels: Kernels
    ) -> None:
        super().__init__(model)
        self.device, self._shelf, self._shares, self._kernels = device, shelf, shares, kernels
        self._arrays: dict[str, torch.Tensor] = {}
        self._leaves: dict[str, torch.Tensor] = {}

    def with_gradient(self, parameter: Parameter) -> torch.Tensor:
        """The whole tensor as a leaf, which passes use until it is replaced or unloaded."""
        if parameter.name not in self._leaves:
            whole = self._rows(parameter, slice(None)) if len(parameter.shape) > 1 else self.array(parameter)
            self._leaves[parameter.name] = whole.reshape(parameter.shape).requires_grad_()
        return self._leaves[parameter.name]

    def array(self, parameter: Parameter) -> torch.Tensor:
        """A small tensor."""
        if parameter.name not in self._arrays:
            self._arrays[parameter.name] = torch.from_numpy(self.read(parameter)).to(self.device)
        return self._leaves.get(parameter.name, self._arrays[parameter.name])

    def matrix(self, parameter: Parameter) -> torch.Tensor:
        try:
            return self._shelf.stored(self.tensors[parameter.name])
        except DamagedTensorError as error:
            raise self._damaged(*error.args) from None

    def slabs(self, parameter: Parameter) -> Iterator[torch.Tensor]:
        """A matrix, some rows at a time."""
        rows, step = parameter.shape[0], self._shares.rows_to_decode(parameter.shape[1])
        return (self._rows(parameter, slice(first, first + step)) for first in range(0, rows, step))

    def stacks(self, parameter: Parameter, experts: np.ndarray) -> Iterator[torch.Tensor]:
        """These experts' matrices, some experts at a time."""
        _, rows, columns = parameter.shape
        step = self._shares.rows_to_decode(rows * columns)
        for first in range(0, len(experts), step):
            wanted = experts[first : first + step, None] * rows + np.arange(rows)
            yield self._rows(parameter, wanted.ravel()).reshape(-1, rows, columns)

    def rough_product(
        self, x: torch.Tensor, parameter: Parameter, experts: np.ndarray | None = None
    ) -> torch.Tensor | None:
        """`x @ matrices.mT` without gradients, if it may be rough and a kernel can read their blocks."""
        name, (count, height) = parameter.name, (1, *parameter.shape)[-3:-1]
        fmt = self.tensors[name].format
        kernel = self._kernels.rough_product(fmt) if self.may_be_rough else None
        if not kernel or self.tensor_scales(parameter):
            return None
        data = self.matrix(parameter).unflatten(0, (count, height))
        if experts is not None and data.device != x.device:  # only these need to go up
            data, experts = data[beside(data, experts)], None
        return kernel(x, data.to(x.device), fmt, None if experts is None else beside(x, experts))

    def look_up(self, table: Parameter, wanted: np.ndarray) -> torch.Tensor:
        """From memory if the table is loaded, or else from the source."""
        if table.name in self._leaves or self.tensors[table.name] in self._shelf:
            return self._rows(table, wanted)
        return torch.from_numpy(self.read_rows(table.name, wanted)).to(self.device)

    def replace(self, tensor: LazyTensor) -> None:
        self.tensors[tensor.name] = tensor
        self._arrays.pop(tensor.name, None)
        self._leaves.pop(tensor.name, None)

    def unload(self) -> None:
        self._shelf.clear()
        self._arrays.clear()
        self._leaves.clear()

    def _rows(self, parameter: Parameter, rows: slice | np.ndarray) -> torch.Tensor:
        """Counted over all experts, and with their tensor scales."""
        if (leaf := self._leaves.get(parameter.name)) is not None:
            return leaf.flatten(end_dim=-2)[rows if isinstance(rows, slice) else beside(leaf, rows)]
        self.matrix(parameter)
        values = self._shelf.floats(self.tensors[parameter.name], rows)
        if scales := self.tensor_scales(parameter):
            of_rows = self.array(scales).repeat_interleave(parameter.shape[-2])[:, None]
            values *= of_rows[rows if isinstance(rows, slice) else beside(values, rows)]
        return values
