"""Tensors as their files hold them, kept on the device while they fit, and decoded a slab at a time."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from blockscale.array_api import beside
from blockscale.backends.tensors import Folded
from blockscale.backends.torch.memory import Shares
from blockscale.files.lazy_array import pieces
from blockscale.files.model import LazyTensor
from blockscale.formats import F16, BlockFormat, FloatFormat
from blockscale.kernels.codec import decode_rows, encode_rows, largest_magnitude

_VALUES_PER_READ = 2**20


class DamagedTensorError(Exception):
    pass


class Shelf:
    def __init__(self, device: torch.device, shares: Shares, threads: int) -> None:
        self._device, self._shares, self._threads = device, shares, threads
        self._held: dict[LazyTensor, torch.Tensor] = {}
        self._bytes_on_device = 0

    def __contains__(self, tensor: LazyTensor) -> bool:
        return tensor in self._held

    def clear(self) -> None:
        self._held.clear()
        self._bytes_on_device = 0

    def stored(self, tensor: LazyTensor) -> torch.Tensor:
        """[rows, row bytes]."""
        if isinstance(tensor, Folded):
            return self.stored(tensor.source)
        if tensor not in self._held:
            data = torch.from_numpy(self._read(tensor, range(tensor.rows)))
            if self._bytes_on_device + data.nbytes <= self._shares.weight_bytes:
                data = data.to(self._device)
                self._bytes_on_device += data.nbytes
            self._held[tensor] = data
        return self._held[tensor]

    def floats(self, tensor: LazyTensor, rows: slice | np.ndarray) -> torch.Tensor:
        """In new memory. A slice of a tensor that is not held is read alone, as that may be a large table."""
        if isinstance(tensor, Folded):
            numbers = np.arange(*rows.indices(tensor.rows)) if isinstance(rows, slice) else rows
            return tensor.scaled(self.floats(tensor.source, rows), numbers)
        if isinstance(rows, slice) and tensor not in self:
            data = torch.from_numpy(self._read(tensor, range(tensor.rows)[rows]))
        else:
            stored = self.stored(tensor)
            data = stored[rows if isinstance(rows, slice) else beside(stored, rows)]
        data, fmt = data.to(self._device), _held_as(tensor)
        if isinstance(fmt, BlockFormat):
            return fmt.decode(data)
        return data.view(getattr(torch, fmt.fields[0][1])).to(torch.float32, copy=True)

    def _read(self, tensor: LazyTensor, wanted: range) -> np.ndarray:
        fmt, height = _held_as(tensor), tensor.rows // tensor.matrices
        data = np.empty((len(wanted), fmt.row_bytes(tensor.columns)), np.uint8)
        step = -(-_VALUES_PER_READ // tensor.columns)

        def read(rows: range) -> bool:
            slab = tensor.read_for_kernels(rows.start, rows.stop)
            if fmt != tensor.format:
                slab = F16.typed(encode_rows(decode_rows(slab, tensor.format), F16).data)
            data[rows.start - wanted.start : rows.stop - wanted.start] = np.ascontiguousarray(slab).view(
                np.uint8
            )
            if isinstance(fmt, BlockFormat):
                return not fmt.invalid_blocks(slab).any()
            return bool(np.isfinite(largest_magnitude(slab)))

        cuts = pieces(wanted.start, wanted.stop, height)
        matrices = (range(number * height + first, number * height + end) for number, first, end in cuts)
        slabs = [rows[first : first + step] for rows in matrices for first in range(0, len(rows), step)]
        with ThreadPoolExecutor(self._threads) as pool:
            if not all(pool.map(read, slabs)):
                raise DamagedTensorError(tensor)
        return data


def _held_as(tensor: LazyTensor) -> BlockFormat | FloatFormat:
    return tensor.format if isinstance(tensor.format, BlockFormat | FloatFormat) else F16
