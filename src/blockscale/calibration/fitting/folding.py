"""Change a sublayer's weights, but not its function, so that they round better.

A matrix's columns are scaled and whatever produces those inputs is scaled back: the norm for the
matrices that read it, and the rows of V or `ffn_up` for those that follow.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from blockscale.calibration.fitting.moments import Energies
from blockscale.calibration.fitting.rounding import floored
from blockscale.calibration.fitting.sublayer import Sublayer
from blockscale.calibration.tensors import matrices_of, read_floats
from blockscale.files.model import LazyTensor
from blockscale.formats import F32
from blockscale.planning.reading import finite_peak

# A column's scale is its input's energy to the first power, over its mean square to the second.
_NORM_POWERS, _MIXER_POWERS, _FFN_POWERS = (0.125, 0.125), (0.125, 0.25), (0.25, 0.125)
_WIDEST_SCALE = 8.0
_SAMPLED_EXPERTS = 8
# ROCm scale bytes are coarse below this size of weight. A larger gain would risk fp16 activations.
_COMFORTABLE_RMS, _LARGEST_GAIN = 0.1, 8.0

# By weight name and expert (None for all tokens).
AllEnergies = Mapping[tuple[str, int | None], Energies]


class Folded(LazyTensor):
    """`source * row_scales * column_scales`. The scales have a row for each expert."""

    def __init__(self, source: LazyTensor) -> None:
        super().__init__(source.name, source.shape, F32)
        self.source, count = source, matrices_of(source)
        self.row_scales = np.ones((count, self.rows // count), np.float32)
        self.column_scales = np.ones((count, self.columns), np.float32)

    def read(self, start: int, stop: int) -> np.ndarray:
        matrices, rows = np.divmod(np.arange(start, stop), self.row_scales.shape[1])
        values = read_floats(self.source, start, stop)
        values *= self.row_scales[matrices, rows, None]
        values *= self.column_scales[matrices if len(self.column_scales) > 1 else 0]
        return values


def fold(sublayer: Sublayer, energies: AllEnergies) -> dict[str, Folded]:
    """The tensors that change."""
    tensors, changed = sublayer.network.weights.tensors, {}

    def folded(name: str) -> Folded:
        if name not in changed:
            changed[name] = Folded(tensors[name])
        return changed[name]

    for name in sublayer.exits:
        for matrix in range(matrices_of(tensors[name])):
            found = energies.get((name, None)) or energies.get((name, matrix))
            if found and found.tokens:
                _fold_exit(sublayer, name, matrix, found.sums, folded)

    entries = [folded(name) for name in sublayer.entries]
    inputs = next(energies[name, None] for name in sublayer.entries if (name, None) in energies)
    squares, spread = [], np.zeros(len(inputs.sums))
    for entry in entries:
        count = len(entry.row_scales)
        squares.append(own := _column_squares(entry, range(0, count, -(-count // _SAMPLED_EXPERTS))))
        spread += own / (own.mean() or 1) * min(entry.rows, entry.columns)
    scales = _scales(inputs.sums, spread, _NORM_POWERS) * _gain(min(own.mean() for own in squares))
    for entry in entries:
        entry.column_scales *= scales
    for part in ("weight", "bias"):
        if f"{sublayer.norm}.{part}" in tensors:
            folded(f"{sublayer.norm}.{part}").column_scales /= scales
    return changed


def _fold_exit(
    sublayer: Sublayer, name: str, matrix: int, energies: np.ndarray, folded: Callable[[str], Folded]
) -> None:
    network, block = sublayer.network, f"blk.{sublayer.index}"
    weights, columns = network.weights, np.arange(len(energies))
    # Which row of the producer feeds each column.
    if "ssm_out" in name:
        producer = f"{block}.ssm_norm"
        feeds = columns % weights.tensors[f"{producer}.weight"].columns
    elif "attn_output" in name:
        producer = f"{block}.attn_v" if f"{block}.attn_v.weight" in weights else f"{block}.attn_qkv"
        head, within = np.divmod(columns, network.head_size)
        feeds = head // (network.heads // network.kv_heads) * network.head_size + within
    elif name.replace("down", "gate") in weights:
        producer, feeds = name.replace("down", "up").removesuffix(".weight"), columns
    else:  # nothing passes through an activation unchanged
        return

    consumer = folded(name)
    squares = _column_squares(consumer, [matrix])
    powers = _FFN_POWERS if sublayer.half else _MIXER_POWERS
    scales = _scales(np.bincount(feeds, energies), np.bincount(feeds, squares), powers)
    scales *= _gain(squares.mean())
    consumer.column_scales[matrix] *= scales[feeds]
    for part in ("weight", "bias"):
        if f"{producer}.{part}" in weights:
            tensor = folded(f"{producer}.{part}")
            (tensor.row_scales if tensor.rows > 1 else tensor.column_scales)[matrix, -len(scales) :] /= scales


def _column_squares(tensor: Folded, matrices: Sequence[int]) -> np.ndarray:
    """Each column's mean square, under the row scales so far."""
    height, total = tensor.row_scales.shape[1], np.zeros(tensor.columns)
    for matrix in matrices:
        values = read_floats(tensor.source, matrix * height, (matrix + 1) * height)
        finite_peak(tensor, values, matrix * height)
        total += np.einsum("i,ij,ij->j", tensor.row_scales[matrix] ** 2, values, values)
    return total / (height * len(matrices))


def _scales(energies: np.ndarray, squares: np.ndarray, powers: tuple[float, float]) -> np.ndarray:
    """A block's error grows with its largest weight, and each column's share with its input's energy."""
    logs = powers[0] * np.log(floored(energies)) - powers[1] * np.log(floored(squares))
    return np.exp(logs - logs.mean()).clip(1 / _WIDEST_SCALE, _WIDEST_SCALE).astype(np.float32)


def _gain(mean_square: float) -> float:
    return float(np.clip(_COMFORTABLE_RMS / np.sqrt(max(mean_square, 1e-30)), 1, _LARGEST_GAIN))
