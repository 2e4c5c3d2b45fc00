"""The output's name: known before any download, so that one which exists is refused at once."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from blockscale.errors import BlockscaleError
from blockscale.files.hub import HUB_URL, model_name
from blockscale.planning.request import Request, expand_home

_SOURCE_SUFFIXES = re.compile(
    r"([-._](b?f16|f32|fp16|fp32))?(-[0-9]{5}-of-[0-9]{5})?(\.gguf)?$", re.IGNORECASE
)


def output_file(request: Request, preset: str) -> Path:
    output = expand_home(request.output)
    if output is not None and not (output.endswith(os.sep) or os.path.isdir(output)):  # noqa: PTH112
        return Path(output)
    return (
        Path(output or "") / f"{_stem(request.source)}{'-MTP' if request.mtp == 'only' else ''}-{preset}.gguf"
    )


def output_folder(request: Request, type_name: str) -> Path:
    output = expand_home(request.output)
    folder = Path(f"{_stem(request.source)}-{type_name}" if output is None else output)
    if folder.suffix.lower() in (".gguf", ".safetensors"):
        raise BlockscaleError(
            f"--container safetensors writes a folder, and {folder} reads as a file; drop its suffix"
        )
    return folder if folder.name else folder.absolute()


def _stem(source: str | Path) -> str:
    if url := HUB_URL.fullmatch(str(source)):
        source = unquote(url["file"] or url["repo"])
    path = Path(os.path.normpath(Path(source).absolute()))
    name = model_name(path.parent if path.suffix in (".safetensors", ".json") else path)
    return _SOURCE_SUFFIXES.sub("", name, count=1) or "model"
