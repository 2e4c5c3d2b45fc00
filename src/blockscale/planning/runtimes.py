"""What is known of the runtimes that load a GGUF."""

from collections.abc import Collection

from blockscale.files.gguf.dialects import ROCMFPX111, TURBOQUANT
from blockscale.files.model import Metadata
from blockscale.formats import FORK_FORMATS, Q2_0_ROCMFPX, Format

THE_FORK = "charlie12345/ROCmFPX"
# Of those that blockscale converts. llama.cpp has them all.
UNKNOWN_TO_THE_FORK = ("bailingmoe3", "laguna", "muse-glimmer", "qwen4exp")
WITHOUT_MTP_IN_THE_FORK = ("deepseek2",)
APPLIED_TWICE_BY_THE_FORK = ".ffn_down_exps.scale"


def runtimes_for(metadata: Metadata, types: Collection[Format], ids: str) -> tuple[str, ...]:
    """Those that have the file's types. Of their architectures, we know only which the fork lacks."""
    entry = metadata.get("general.architecture")
    forks = () if entry and str(entry.value) in UNKNOWN_TO_THE_FORK else ("the ROCmFPX forks of llama.cpp",)
    if not any(fmt in FORK_FORMATS for fmt in types):
        return "llama.cpp", "Ollama", "LM Studio", *forks
    if ids == TURBOQUANT.name:
        return ("the TurboQuant forks of llama.cpp that have ROCmFP4",)
    if forks and Q2_0_ROCMFPX in types:
        return ("ROCmFPX/ROCmFPX" if ids == ROCMFPX111.name else "ciru-ai/ROCmFPX",)
    return forks
