"""Small helpers over lazy tensors."""

from collections.abc import Iterable

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.model import LazyTensor
from blockscale.formats import Format
from blockscale.kernels.codec import largest_magnitude
from blockscale.planning.reading import finite_peak, read_values, slab_ranges

_LARGEST_PLAUSIBLE = 65504  # float16's; trained weights are far below it
_LARGEST_FOLDABLE = 1e35


def check_weights(tensor: LazyTensor) -> None:
    """Before it is used: an overflow would show only later, in a tensor that is sound."""
    for _, start, stop in slab_ranges(tensor, by_matrix=False):
        peak = finite_peak(tensor, read_values(tensor, start, stop), start)
        if peak > (_LARGEST_PLAUSIBLE if tensor.rows > 1 else _LARGEST_FOLDABLE):
            raise too_large(tensor, peak)


def implausible_vectors(tensors: Iterable[LazyTensor]) -> list[str]:
    """Warnings. A vector is never rounded, so the harm that it does shows in the matrices after it."""
    vectors = (
        own for own in tensors if own.rows == 1 and own.name != "rope_freqs.weight"
    )  # that one divides
    peaks = {own.name: largest_magnitude(read_values(own, 0, 1)) for own in vectors}
    return [
        f"{name} holds a weight of {peak:.3g}, which may ruin the matrices after it; check the source"
        for name, peak in peaks.items()
        if _LARGEST_PLAUSIBLE < peak <= _LARGEST_FOLDABLE
    ]


def too_large(tensor: LazyTensor, peak: float) -> BlockscaleError:
    return BlockscaleError(
        f"{tensor.name} holds a weight of {peak:.3g}, which overflows calibration; "
        "the source is probably damaged, so download or save it again"
    )


class HeldTensor(LazyTensor):
    """In memory. `data` is [rows, row bytes]."""

    def __init__(self, name: str, shape: tuple[int, ...], format: Format, data: np.ndarray) -> None:
        super().__init__(name, shape, format)
        self.data = format.typed(data)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.data[start:stop]
