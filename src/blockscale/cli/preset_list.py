"""The presets as a table."""

from blockscale.cli.text import say_table
from blockscale.planning.presets import PRESETS


def show_presets() -> None:
    rows: list[tuple[object, ...]] = [("number", "preset", "base type", "bits", "for")]
    for preset in PRESETS.values():
        number = "" if preset.file_type is None else preset.file_type
        base = (preset.base.label, f"{preset.base.bits_per_weight:.2f}") if preset.base else ("", "")
        rows.append((number, preset.name, *base, "" if preset.base is None else preset.runtime))
    say_table(rows, right={0, 3})
