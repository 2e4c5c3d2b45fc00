"""An output folder that appears only when all its files are complete, and never replaces any file."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from blockscale.errors import BlockscaleError
from blockscale.files.staging.destination import check_destination, explained
from blockscale.files.staging.disk import sync, write_at
from blockscale.files.staging.output import StagedOutput


def check_folder(path: Path) -> None:
    """Refuse a path that a new folder cannot be renamed to. An empty folder may be there."""
    with explained(path):
        if not os.path.lexists(path):
            check_destination(path, force=False)
        elif not path.is_dir() or any(path.iterdir()):
            raise BlockscaleError(
                f"{path} already exists, and not even --force puts a folder in its place; "
                "remove it, or name a new or empty folder with -o"
            )
        elif path.is_symlink() or path.is_mount() or path.samefile(Path.cwd()):
            raise BlockscaleError(
                f"cannot write {path}: a link, a mount point or the current folder cannot be replaced; "
                "name a new folder inside it with -o"
            )


class StagedFolder(StagedOutput):
    """The parts become the files of one folder. `files` has their names and sizes."""

    def __init__(self, folder: Path, files: Sequence[tuple[str, int]], fingerprint: bytes) -> None:
        super().__init__([(folder, size) for _, size in files], fingerprint, force=False)
        self._names = [name for name, _ in files]
        self._draft = self._folder / "blockscale-folder"

    def publish(self, headers: Sequence[bytes]) -> None:
        self._stop_flushing()
        if self._flush_error:
            raise self._flush_error
        folder = self._paths[0]
        for part, header in zip(self.parts, headers, strict=True):
            write_at(part, header, 0)
            sync(part)
        check_folder(folder)
        for part, name in zip(self.parts, self._names, strict=True):
            (self._draft / name).parent.mkdir(parents=True, exist_ok=True)
            part.rename(self._draft / name)
        with suppress(OSError):  # not every file system can flush a folder
            sync(self._draft)
        self._draft.rename(folder)  # which fails if that has come to hold anything

    def _remove_parts(self) -> None:
        super()._remove_parts()
        shutil.rmtree(self._draft, ignore_errors=True)
