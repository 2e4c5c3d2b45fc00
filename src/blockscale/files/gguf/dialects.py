"""The numberings of the ROCm types. In memory everything has the ROCmFPX forks' numbers."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from blockscale.errors import BlockscaleError
from blockscale.files.model import Metadata
from blockscale.formats import (
    FORK_FORMATS,
    Q2_0_ROCMFPX,
    Q4_0_ROCMFP4,
    Q4_0_ROCMFP4_FAST,
    Format,
    format_with_id,
)

FILE_TYPE_KEY = "general.file_type"


@dataclass(frozen=True)
class Dialect:
    name: str
    tensor_ids: dict[Format, int]  # of the ROCm types that it has; stock types are the same everywhere
    # Its own general.file_type numbers, each with the presets that it labels. The first gives it its name.
    file_types: dict[int, tuple[int, ...]]

    def tensor_id(self, fmt: Format, tensor_name: str) -> int:
        if fmt in FORK_FORMATS and fmt not in self.tensor_ids:
            raise BlockscaleError(
                f"the {self.name} ids have no number for {fmt.label}, the type of {tensor_name}; "
                f"use the {ROCMFPX.name} ids"
            )
        return self.tensor_ids.get(fmt, fmt.ggml_id)

    def written_file_type(self, preset_number: int) -> int:
        labels = (label for label, presets in self.file_types.items() if preset_number in presets)
        return next(labels, preset_number)

    def preset_number(self, file_type: int) -> int:
        return self.file_types.get(file_type, (file_type,))[0]


ROCMFPX = Dialect("rocmfpx", {fmt: fmt.ggml_id for fmt in FORK_FORMATS}, {})
ROCMFPX111 = Dialect("rocmfpx111", ROCMFPX.tensor_ids | {Q2_0_ROCMFPX: 111}, {})
TURBOQUANT = Dialect(
    "turboquant", {Q4_0_ROCMFP4: 47, Q4_0_ROCMFP4_FAST: 48}, {41: (100, 101, 102), 42: (103, 104, 105, 106)}
)
DIALECTS = {dialect.name: dialect for dialect in (ROCMFPX, TURBOQUANT, ROCMFPX111)}

# What other forks mean by these tensor ids. Where we have a meaning too, the size must prove it.
CONTESTED_IDS = {
    42: "a 2-bit type with other blocks, or a KV-cache type, in some forks",
    43: "another type in some forks",
    47: "TQ4_1S or Q2_0 in some TurboQuant forks",
    48: "free for any fork to assign",
    105: "a KV-cache type in the ROCmFPX forks",
    106: "a KV-cache type in the ROCmFPX forks",
    107: "a 7-bit type in some ROCmFPX forks",
    **dict.fromkeys(range(108, 112), "another type in some ROCmFPX forks"),
}


def dialect_named(name: str) -> Dialect:
    if name not in DIALECTS:
        raise BlockscaleError(f"unknown ids {name!r}; choose {' or '.join(DIALECTS)}")
    return DIALECTS[name]


def identify(tensor_id: int) -> tuple[Format | None, Dialect | None]:
    """The type that an id stands for, if known, and its dialect, unless it is a stock type."""
    for dialect in DIALECTS.values():
        for fmt, number in dialect.tensor_ids.items():
            if number == tensor_id:
                return fmt, dialect
    return format_with_id(tensor_id), None


def dialect_with(tensor_ids: Collection[int]) -> Dialect | None:
    """The first that has all these ids."""
    return next((d for d in DIALECTS.values() if set(tensor_ids) <= set(d.tensor_ids.values())), None)


def relabelled(metadata: Metadata, renumber: Callable[[int], int]) -> Metadata:
    """The metadata with general.file_type renumbered, if it has one."""
    label = metadata.get(FILE_TYPE_KEY)
    if label is None or type(label.value) is not int:
        return metadata
    return metadata | {FILE_TYPE_KEY: replace(label, value=renumber(label.value))}
