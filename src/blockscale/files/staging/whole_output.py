"""Small output files, written in one go."""

from pathlib import Path

from blockscale.files.staging.output import OutputFile, StagedOutput


def write_whole(path: Path, data: bytes, *, force: bool) -> None:
    """The file appears only when it is complete."""
    with StagedOutput([OutputFile.holding(path, data)], b"whole", force=force) as output:
        output.publish()
