"""How the architecture of a checkpoint or a GGUF is found."""

import importlib
import pkgutil
from collections.abc import Iterable
from functools import cache

from blockscale.errors import BlockscaleError, Refusal
from blockscale.files.gguf.tensor_lists import ROTATION_PREFIX, is_rotated
from blockscale.files.model import Model
from blockscale.models import architectures
from blockscale.models.convert.base import Architecture
from blockscale.models.convert.config import Config
from blockscale.models.gguf.unread_keys import refuse_other_functions
from blockscale.models.network import Network
from blockscale.models.parameters import Parameters
from blockscale.models.settings import Settings


class UnknownArchitectureError(Refusal):
    """There is no forward pass for this model."""


@cache
def known_architectures() -> tuple[type[Architecture], ...]:
    modules = pkgutil.iter_modules(architectures.__path__, f"{architectures.__name__}.")
    members = (member for module in modules for member in vars(importlib.import_module(module.name)).values())
    return tuple(
        dict.fromkeys(own for own in members if isinstance(own, type) and "model_types" in vars(own))
    )


def model_types_of(known: Iterable[type[Architecture]]) -> str:
    return ", ".join(sorted(own for kind in known for own in kind.model_types if not own.endswith("_text")))


def architecture_for(config: Config) -> type[Architecture]:
    match config.values:
        case {"model_type": str(label)} | {"architectures": [str(label), *_]}:
            wanted = _plain(label.removesuffix("ForCausalLM").removesuffix("LMHeadModel"))
        case _:
            raise config.invalid("model_type", "the name of the architecture")
    for architecture in known_architectures():
        if wanted in map(_plain, architecture.model_types):
            return architecture
    known = model_types_of(known_architectures())
    raise BlockscaleError(
        f"{config.path}: cannot convert the architecture {label!r} (known: {known}); convert it with "
        "llama.cpp's convert_hf_to_gguf.py --outtype bf16, then quantize that GGUF"
    )


def network_for(model: Model) -> Network:
    settings = Settings(model)
    if is_rotated(model.metadata):
        raise BlockscaleError(
            f"{settings.source} has {ROTATION_PREFIX}* keys: its matrices need their inputs rotated, so "
            "blockscale cannot run or calibrate it; "
            "run it with a recent llama.cpp, or start from the original model"
        )
    for architecture in known_architectures():
        if architecture.name == settings.architecture:
            network = architecture.network(settings, Parameters(model))
            refuse_other_functions(network)
            return network
    known = ", ".join(sorted({architecture.name for architecture in known_architectures()}))
    raise UnknownArchitectureError(
        f"{settings.source}: cannot run the architecture {settings.architecture!r} (known: {known})",
        "run it with llama.cpp, after `blockscale export` if it has ROCm types",
    )


def _plain(label: str) -> str:
    return label.lower().replace("_", "")
