"""Whatever a user names as a model, opened as one: a hub id, a checkpoint folder or a GGUF."""

from pathlib import Path

from blockscale.files.gguf.reader import read_gguf
from blockscale.files.hub import resolve_source
from blockscale.files.model import Model

MTP_MODES = ("keep", "drop", "only")


def open_model(
    source: str | Path, revision: str | None = None, mtp: str = "keep", tokenizer_pre: str | None = None
) -> Model:
    """`mtp` and `tokenizer_pre` steer a conversion; a GGUF is read as it is."""
    path = resolve_source(source, revision, check_config=_check_config)
    if not path.is_dir():
        return read_gguf(path)
    from blockscale.models.convert.checkpoint import convert_checkpoint

    return convert_checkpoint(path, mtp=mtp, tokenizer_pre=tokenizer_pre)


# The converter is imported late, since a GGUF source needs none of its modules.
def _check_config(folder: Path) -> None:
    from blockscale.models.convert.checkpoint import check_config

    check_config(folder)
