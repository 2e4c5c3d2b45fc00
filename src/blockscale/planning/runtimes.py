"""What is known of the runtimes that load a GGUF."""

from collections.abc import Collection

from blockscale.files.gguf.dialects import ROCMFPX111, TURBOQUANT
from blockscale.files.gguf.tensor_lists import is_rotated
from blockscale.files.gguf.writer import TensorEntry
from blockscale.files.model import Metadata
from blockscale.formats import FORK_FORMATS, Q2_0_ROCMFPX
from blockscale.models.gguf.other_writers import TOWER_PREFIXES

THE_FORK = "charlie12345/ROCmFPX"
# Of those that blockscale converts. llama.cpp has them all.
UNKNOWN_TO_THE_FORK = ("bailingmoe3", "laguna", "muse-glimmer", "qwen4exp")
_WITHOUT_MTP_IN_THE_FORK = ("deepseek2",)
APPLIED_TWICE_BY_THE_FORK = ".ffn_down_exps.scale"


def runtimes_for(metadata: Metadata, tensors: Collection[TensorEntry], ids: str) -> tuple[str, ...]:
    """Those that have the file's types, less any that we know to refuse or misread the model."""
    types, names = {tensor.format for tensor in tensors}, [tensor.name for tensor in tensors]
    is_stock = types.isdisjoint(FORK_FORMATS)
    if "token_embd.weight" in names and any(name.startswith(TOWER_PREFIXES) for name in names):
        return ("Ollama",) if is_stock else ()
    forks = (
        ("the ROCmFPX forks of llama.cpp",)
        if not (refusal_by_the_fork(metadata) or is_rotated(metadata))
        else ()
    )
    if is_stock:
        return "llama.cpp", "Ollama", "LM Studio", *forks
    if ids == TURBOQUANT.name:
        return ("the TurboQuant forks of llama.cpp that have ROCmFP4",)
    if forks and Q2_0_ROCMFPX in types:
        return ("ROCmFPX/ROCmFPX" if ids == ROCMFPX111.name else "ciru-ai/ROCmFPX",)
    return forks


def refusal_by_the_fork(metadata: Metadata) -> str | None:
    """Why it would not load this model in ROCm types."""
    architecture = str(entry.value) if (entry := metadata.get("general.architecture")) else ""
    mtp = metadata.get(f"{architecture}.nextn_predict_layers")
    if architecture in UNKNOWN_TO_THE_FORK:
        return (
            f"{THE_FORK} does not know the architecture {architecture}, and stock llama.cpp does not know "
            "the ROCm types, so neither loads this file; unless your fork has both, choose a stock preset, "
            "as --for stock does"
        )
    if architecture in _WITHOUT_MTP_IN_THE_FORK and mtp and str(mtp.value) != "0":
        return (
            f"{THE_FORK} does not load a {architecture} that has an MTP head; for that fork, add --mtp drop"
        )
    return None
