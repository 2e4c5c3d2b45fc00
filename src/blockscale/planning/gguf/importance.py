"""Match an importance matrix to a plan, and say before work starts where it will not help."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.imatrix import Imatrix, read_imatrix
from blockscale.files.model import Metadata, Model
from blockscale.formats import BlockFormat
from blockscale.models.blocks import block_of
from blockscale.models.gguf.merged import part_names
from blockscale.planning.gguf.metadata import short_text, u32
from blockscale.planning.plan import PlannedTensor
from blockscale.planning.roles import TABLES, Role, role_of
from blockscale.words import some_of


@dataclass(frozen=True)
class Importance:
    """An imatrix, less the entries that the user has set aside."""

    path: str  # as typed
    entries: dict[str, np.ndarray]
    set_aside: frozenset[str]
    labels: Metadata


@dataclass
class Matched:
    vectors: dict[str, np.ndarray] = field(default_factory=dict)  # [matrices, columns], by tensor
    warnings: list[str] = field(default_factory=list)


def load_importance(path: str | Path, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> Importance:
    """`include` and `exclude` are parts of tensor names."""
    imatrix = read_imatrix(Path(path))
    entries = {
        name: values
        for name, values in imatrix.entries.items()
        if (not include or any(part in name for part in include))
        and not any(part in name for part in exclude)
    }
    set_aside = frozenset(imatrix.entries.keys() - entries.keys())
    return Importance(str(path), entries, set_aside, _labels(str(path), imatrix, len(entries)))


def for_blocks_of(importance: Importance, model: Model) -> Importance:
    """Without the entries for blocks that were left out on purpose, and so are no sign of another model."""
    blocks = {None, *(block_of(tensor.name) for tensor in model.tensors)}
    entries = {name: values for name, values in importance.entries.items() if block_of(name) in blocks}
    return replace(importance, entries=entries)


def in_names_of(importance: Importance, model: Model) -> Importance:
    """The parts of a merged matrix read the same input, so an entry for either form serves the other."""
    names, entries = {tensor.name for tensor in model.tensors}, dict(importance.entries)
    set_aside = set(importance.set_aside)
    for name in sorted((entries.keys() | set_aside) - names):
        if parts := [part for part in part_names(name) if part in names]:
            if name in entries:
                entries = dict.fromkeys(parts, entries.pop(name)) | entries
            else:
                set_aside.update(parts)
    for name in sorted(names - entries.keys() - set_aside):
        if found := [entries.pop(part) for part in part_names(name) if part in entries and part not in names]:
            entries[name] = found[0]
    return replace(importance, entries=entries, set_aside=frozenset(set_aside))


def _labels(path: str, imatrix: Imatrix, entry_count: int) -> Metadata:
    labels = {"file": short_text(path)}
    if imatrix.datasets:
        labels["dataset"] = short_text(imatrix.datasets[0])
    labels["entries_count"] = u32(entry_count)
    if imatrix.chunk_count > 0:
        labels["chunks_count"] = u32(imatrix.chunk_count)
    return {f"quantize.imatrix.{key}": value for key, value in labels.items()} if entry_count else {}


def unweighted_blocks(vector: np.ndarray, fmt: BlockFormat) -> np.ndarray:
    """A flag for each block of a row: has one of its groups no importance at all?

    Every scale then fits that group equally well, and the search would keep one that erases it.
    """
    return vector.reshape(-1, fmt.groups, fmt.group_size).max(axis=2).min(axis=1) <= 0


def match_importance(importance: Importance, tensors: Iterable[PlannedTensor]) -> Matched:
    matched = Matched()
    names, missing, with_zeros = set(), [], []
    for tensor in tensors:
        names.add(tensor.name)
        fmt, role = tensor.format, role_of(tensor.name)
        if tensor.copied or not isinstance(fmt, BlockFormat):
            continue
        values = importance.entries.get(tensor.name)
        if values is not None and values.size != tensor.columns * tensor.matrices:
            if role == Role.EMBEDDING:  # a table lookup has no input columns; llama-quantize ignores it too
                continue
            raise BlockscaleError(
                f"{importance.path} was made for another model: its entry for {tensor.name} has "
                f"{values.size} values, not {tensor.columns * tensor.matrices}; collect one for this model"
            )
        if not fmt.uses_importance(tensor.search):
            continue
        if values is not None:
            matched.vectors[tensor.name] = values.reshape(tensor.matrices, tensor.columns)
            if unweighted_blocks(values, fmt).any():
                with_zeros.append(tensor.name)
        elif role not in TABLES and tensor.name not in importance.set_aside:  # llama-imatrix skips the tables
            missing.append(tensor.name)

    strangers = [name for name in importance.entries if name not in names]
    for found, message in (
        (strangers, "may be for another model: it has entries for tensors that are not here"),
        (missing, "has no entry for these tensors, which are encoded unweighted"),
        (with_zeros, "gives zero importance to whole blocks, which are encoded unweighted, in"),
    ):
        if found:
            matched.warnings.append(f"{importance.path} {message}: {some_of(found)}")
    if not matched.vectors and not matched.warnings:
        matched.warnings.append(f"{importance.path} has no effect: no tensor's encoder can use its entries")
    return matched
