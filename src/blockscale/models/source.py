"""Whatever a user names as a model, opened as one: a hub id, a checkpoint folder or a GGUF."""

from functools import partial
from pathlib import Path

from blockscale.files.gguf.reader import read_gguf
from blockscale.files.hub import resolve_source
from blockscale.files.model import Model, Value, ValueType
from blockscale.models.gguf.merged import unmerged
from blockscale.models.gguf.other_writers import translated
from blockscale.models.gguf.pruning import select_mtp


def open_model(
    source: str | Path,
    revision: str | None = None,
    mtp: str = "keep",
    tokenizer_pre: str | None = None,
    *,
    to_run: bool = True,
) -> Model:
    """`mtp` keeps the multi-token prediction head, drops it, or gives only the head, as a draft model.

    A GGUF that is only to be copied or rounded, and not `to_run`, may hold any keys and tensors.
    """
    path = resolve_source(source, revision, check_config=partial(_check_small_files, tokenizer_pre))
    if path.is_dir():
        from blockscale.models.conversion import convert_checkpoint

        model = convert_checkpoint(path, mtp=mtp, tokenizer_pre=tokenizer_pre)
        # Conversion has accounted for the rest.
        to_run = to_run and any(key.endswith(".pooling_type") for key in model.metadata)
    else:
        model = select_mtp(unmerged(translated(read_gguf(path))), mtp)
        if tokenizer_pre is not None:
            model.metadata["tokenizer.ggml.pre"] = Value(ValueType.STRING, tokenizer_pre)
    if to_run:
        from blockscale.models.accounting import accounted_for  # it brings the architectures

        return accounted_for(model)
    return model


# The converter is imported late, since a GGUF source needs none of its modules.
def _check_small_files(tokenizer_pre: str | None, folder: Path) -> None:
    from blockscale.models.conversion import check_small_files

    check_small_files(folder, tokenizer_pre)
