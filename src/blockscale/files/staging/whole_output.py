"""Small output files, written in one go."""

import hashlib
from pathlib import Path

from blockscale.files.staging.destination import explained
from blockscale.files.staging.output import OutputFile, StagedOutput
from blockscale.files.staging.publication import Publication
from blockscale.files.staging.receipt import Receipt


def write_whole(path: Path, data: bytes, *, force: bool) -> None:
    """The file appears only when it is complete. One with the same bytes is not in the way."""
    with explained(path), Receipt(path, hashlib.sha256(data).digest()) as receipt:
        is_same = path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data
        publication = Publication([path], receipt, force=force or is_same)
        with StagedOutput([OutputFile.holding(path, data)], receipt.identity, publication) as output:
            output.publish()
