"""Change a sublayer's weights, but not its function, so that they round better.

A matrix's columns are scaled and whatever produces those inputs is scaled back: the norm for the
matrices that read it, and the rows of V or `ffn_up` for those that follow. The hidden units of a
feed-forward network are also sorted, so that a block holds columns of like importance.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from blockscale.files.model import LazyTensor
from blockscale.formats import F32
from blockscale.kernels.codec import decode_rows
from blockscale.pipeline.calibration.knobs import K
from blockscale.pipeline.calibration.moments import Energies
from blockscale.pipeline.calibration.rounding import floored
from blockscale.pipeline.calibration.sublayer import Sublayer
from blockscale.pipeline.calibration.tensors import matrices_of, read_floats
from blockscale.pipeline.slabs import finite_peak

_WIDEST_SCALE = 8.0
# ROCm scale bytes are coarse below this size of weight. A larger gain would risk fp16 activations.
_COMFORTABLE_RMS, _LARGEST_GAIN = 0.1, 8.0

# By weight name and expert (None for all tokens).
AllEnergies = Mapping[tuple[str, int | None], Energies]


class Folded(LazyTensor):
    """`source * row_scales * column_scales`, then reordered. Scales and orders have a row for each expert."""

    def __init__(self, source: LazyTensor) -> None:
        super().__init__(source.name, source.shape, F32)
        self.source, count = source, matrices_of(source)
        self.row_scales = np.ones((count, self.rows // count), np.float32)
        self.column_scales = np.ones((count, self.columns), np.float32)
        self.row_order: np.ndarray | None = None
        self.column_order: np.ndarray | None = None
        self._held: tuple[int, np.ndarray] | None = None  # the matrix whose rows are being picked

    def read(self, start: int, stop: int) -> np.ndarray:
        height, parts = self.row_scales.shape[1], []
        for matrix in range(start // height, -(-stop // height)):
            first = matrix * height
            rows = np.arange(max(start, first), min(stop, first + height)) - first
            if self.row_order is None:
                values = read_floats(self.source, first + rows[0], first + rows[-1] + 1)
            else:
                rows, held = self.row_order[matrix, rows], self._held
                if held is None or held[0] != matrix:
                    self._held = held = matrix, self.source.read(first, first + height)
                values = decode_rows(held[1][rows], self.source.format)
            values = values * self.row_scales[matrix, rows, None] * self.column_scales[matrix]
            parts.append(
                values if self.column_order is None else values.take(self.column_order[matrix], axis=1)
            )
        return np.concatenate(parts)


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
    squares = [
        _column_squares(entry, range(0, len(entry.row_scales), -(-len(entry.row_scales) // 8)))
        for entry in entries
    ]
    spread = sum(
        own / (own.mean() or 1) * min(entry.rows, entry.columns)
        for own, entry in zip(squares, entries, strict=True)
    )
    scales = _scales(inputs.sums, spread, K("EA", 0.25), K("EB", 0.25)) * _gain(
        min(own.mean() for own in squares)
    )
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
    is_ffn = "ffn" in name
    scales = _scales(
        np.bincount(feeds, energies),
        np.bincount(feeds, squares),
        K("XA", 0.25) if is_ffn else K("OA", 0.125),
        K("XB", 0.25) if is_ffn else K("OB", 0.25),
    )
    scales *= _gain(squares.mean())
    consumer.column_scales[matrix] *= scales[feeds]
    for part in ("weight", "bias"):
        if f"{producer}.{part}" in weights:
            tensor = folded(f"{producer}.{part}")
            (tensor.row_scales if tensor.rows > 1 else tensor.column_scales)[matrix, -len(scales) :] /= scales

    if is_ffn and K("PERM", 1):
        order = np.argsort(-energies * squares, kind="stable")
        _reorder(consumer, "column_order", matrix, order)
        for source in (producer, producer.replace("ffn_up", "ffn_gate")):
            _reorder(folded(f"{source}.weight"), "row_order", matrix, order)
            if f"{source}.bias" in weights:
                _reorder(folded(f"{source}.bias"), "column_order", matrix, order)


def _reorder(tensor: Folded, axis: str, matrix: int, order: np.ndarray) -> None:
    if getattr(tensor, axis) is None:
        setattr(tensor, axis, np.tile(np.arange(len(order)), (len(tensor.row_scales), 1)))
    getattr(tensor, axis)[matrix] = order


def _column_squares(tensor: Folded, matrices: Sequence[int]) -> np.ndarray:
    """Each column's mean square, under the row scales so far."""
    height, total = tensor.row_scales.shape[1], np.zeros(tensor.columns)
    for matrix in matrices:
        values = read_floats(tensor.source, matrix * height, (matrix + 1) * height)
        finite_peak(tensor, values, matrix * height)
        total += np.einsum("i,ij,ij->j", tensor.row_scales[matrix] ** 2, values, values)
    return total / (height * len(matrices))


def _scales(energies: np.ndarray, squares: np.ndarray, a: float, b: float) -> np.ndarray:
    """A block's error grows with its largest weight, and each column's share with its input's energy."""
    logs = a * np.log(floored(energies)) - b * np.log(floored(squares))
    return np.exp(logs - logs.mean()).clip(1 / _WIDEST_SCALE, _WIDEST_SCALE).astype(np.float32)


def _gain(mean_square: float) -> float:
    return float(np.clip(_COMFORTABLE_RMS / np.sqrt(max(mean_square, 1e-30)), 1, _LARGEST_GAIN))
