"""What the user asked of calibration, checked before any model is opened."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockscale.errors import BlockscaleError
from blockscale.files.gguf.dialects import dialect_named
from blockscale.files.staging.destination import check_destination
from blockscale.formats import (
    BLOCK_FORMATS,
    MXFP4,
    NVFP4,
    Q2_0_ROCMFPX,
    ROCM_FORMATS,
    BlockFormat,
    Format,
    format_named,
)
from blockscale.planning.job import Destination
from blockscale.planning.recipe import Recipe

DEFAULT_TOKENS = 16384
_MOST_TOKENS = 2**22
_MOST_BITS = 32
# Every fork loads these.
_USUAL_TYPES = tuple(fmt for fmt in BLOCK_FORMATS if fmt not in (Q2_0_ROCMFPX, MXFP4, NVFP4))


@dataclass(frozen=True)
class Options:
    text: Path | None = None  # None: the model writes its own
    tokens: int = DEFAULT_TOKENS
    seed: int = 0
    statistics: Path | None = None
    target_size: int | None = None  # bytes
    target_bpw: float | None = None
    types: tuple[Format, ...] = _USUAL_TYPES
    save_mix: Path | None = None
    report: Path | None = None

    def __post_init__(self) -> None:
        if type(self.tokens) is not int or not 1 <= self.tokens <= _MOST_TOKENS:
            raise BlockscaleError(f"cannot calibrate on {self.tokens!r} tokens; choose 1 to {_MOST_TOKENS:,}")
        if type(self.seed) is not int or self.seed < 0:
            raise BlockscaleError(f"the seed is {self.seed!r}; give a whole number, 0 or more")
        if self.target_size is not None and self.target_bpw is not None:
            raise BlockscaleError("--target-size and --target-bpw both set the size; give one of them")
        if self.target_bpw is not None and not 0 < self.target_bpw <= _MOST_BITS:
            raise BlockscaleError(
                f"--target-bpw is {self.target_bpw}; give a positive number up to {_MOST_BITS}, such as 4.5"
            )

    @property
    def has_target(self) -> bool:
        return self.target_size is not None or self.target_bpw is not None


def calibration_options(
    calibrate: bool,
    asked: Mapping[str, Any],
    recipe: Recipe,
    destination: Destination,
    imatrix: object,
    force: bool,
) -> Options | None:
    """`asked` has Options' fields, with None for those not given. A text or a target implies calibration."""
    given = {name: value for name, value in asked.items() if value is not None}
    has_target = "target_size" in given or "target_bpw" in given
    if not (calibrate or has_target or "text" in given):
        if given:
            flag = next(iter(given)).replace("tokens", "calibration_tokens").replace("_", "-")
            raise BlockscaleError(f"--{flag} belongs to calibration; add --calibrate or a size target")
        return None
    for wrong, message in (
        (imatrix, "calibration collects its own statistics; leave out --imatrix"),
        (
            "types" in given and not has_target,
            "--types limits a size target's choice; add --target-size or --target-bpw",
        ),
        (
            has_target and (recipe.pure or recipe.preset.pure),
            "a size target mixes types; limit them with --types, not --pure",
        ),
        (
            not isinstance(recipe.preset.base, BlockFormat),
            f"the preset {recipe.preset.name} rounds nothing that calibration could improve; choose another",
        ),
    ):
        if wrong:
            raise BlockscaleError(message)
    given["types"] = _parse_types(given.get("types"), destination.ids)
    options = Options(**given)
    if options.text and not options.text.is_file():
        raise BlockscaleError(f"the calibration text {options.text} is not a file; check the path")
    taken = [destination.path, *filter(None, [options.text])]
    for path, replaces in ((options.statistics, True), (options.save_mix, force), (options.report, force)):
        if path:
            if any(path.resolve() == other.resolve() for other in taken):
                raise BlockscaleError(f"{path} is named for two purposes; give each its own file")
            check_destination(path, force=replaces)
            taken.append(path)
    return options


def _parse_types(names: str | Sequence[str] | None, ids: str) -> tuple[Format, ...]:
    """Those that a size target may choose from. By default, the usual ones that the dialect has."""
    dialect = dialect_named(ids)
    if names is None:
        return tuple(fmt for fmt in _USUAL_TYPES if fmt not in ROCM_FORMATS or fmt in dialect.tensor_ids)
    listed = names.replace(",", " ").split() if isinstance(names, str) else names
    types = tuple(dict.fromkeys(map(format_named, listed)))
    if not types:
        raise BlockscaleError("--types is empty; list tensor types, such as q4_0_rocmfp4,q6_k")
    for fmt in types:
        dialect.tensor_id(fmt, "--types")
    return types
