"""Sizes in words, in powers of 1000, as downloads and disks are measured."""


def format_size(nbytes: float) -> str:
    if nbytes < 1000:
        return f"{nbytes:.0f} B"
    for unit in ("kB", "MB", "GB"):
        nbytes /= 1000
        if nbytes < 999.95:
            return f"{nbytes:.1f} {unit}"
    return f"{nbytes / 1000:.1f} TB"


def axis_unit(largest: float) -> tuple[str, float]:
    """The unit for a chart of models' sizes, and its bytes."""
    return ("GB", 1e9) if largest >= 1e9 else ("MB", 1e6)
