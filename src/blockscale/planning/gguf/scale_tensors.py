"""NAME.scale tensors, by which llama.cpp multiplies the product of NAME.weight."""

from dataclasses import dataclass, replace

import numpy as np

from blockscale.files.model import LazyTensor, Model
from blockscale.formats import F8_E4M3, F32, FORK_FORMATS, NVFP4
from blockscale.kernels.codec import as_float32
from blockscale.models.blocks import architecture_of, block_of, mtp_layers, scale_name
from blockscale.planning.plan import PlannedTensor
from blockscale.planning.reading import read_values
from blockscale.planning.runtimes import APPLIED_TWICE_BY_THE_FORK
from blockscale.words import some_of

_ATTENTION = {"attn_q", "attn_k", "attn_v", "attn_output"}
_FEED_FORWARD = {"ffn_gate", "ffn_up", "ffn_down"}
_EXPERTS = {f"{name}_exps" for name in _FEED_FORWARD}
_SHARED_EXPERT = {f"{name}_shexp" for name in _FEED_FORWARD}
_LINEAR_ATTENTION = {"attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_out"}

# llama.cpp loads these scales for any architecture, but a graph that does not apply one ignores it
# in silence. So this lists only what a test has seen applied.
APPLIED_SCALES = {
    "llama": _ATTENTION | _FEED_FORWARD | _EXPERTS,
    "gemma3": _ATTENTION,
    "qwen2": _ATTENTION,
    "qwen3": _ATTENTION | _FEED_FORWARD,
    "qwen3moe": _ATTENTION | _EXPERTS,
    "qwen35": _ATTENTION | _LINEAR_ATTENTION | _FEED_FORWARD,
    "qwen35moe": _ATTENTION | _LINEAR_ATTENTION | _EXPERTS | _SHARED_EXPERT,
}


class _TimesItsScale(LazyTensor):
    """A weight times the scale that came with it."""

    def __init__(self, weight: LazyTensor, scale: LazyTensor) -> None:
        super().__init__(weight.name, weight.shape, F32)
        self._weight = weight
        self._factors = as_float32(read_values(scale, 0, scale.rows)).reshape(-1, 1)

    def read(self, start: int, stop: int) -> np.ndarray:
        matrix = np.arange(start, stop) // (self.rows // len(self._factors))
        with np.errstate(all="ignore"):
            return as_float32(read_values(self._weight, start, stop)) * self._factors[matrix]


@dataclass(frozen=True)
class Rescaled:
    tensors: list[PlannedTensor]
    sources: dict[str, LazyTensor]
    notes: list[str]


def plan_scales(planned: list[PlannedTensor], model: Model, add_scales: bool, calibrated: bool) -> Rescaled:
    """Give new NVFP4 tensors a scale where it will be applied, and fold in those that no longer fit.

    An NVFP4 source decodes to values of up to 2688, more than the ROCm types hold, so its scale is
    folded in when its type changes, and so is an F8_E4M3 one's. A calibrated file for the fork also
    does without those that the fork misapplies. Any other is copied, and stays right.
    """
    sources = {tensor.name: tensor for tensor in model.tensors}
    scalable = _scalable(model) if add_scales else set()
    spares_the_fork = calibrated and any(tensor.format in FORK_FORMATS for tensor in planned)
    scaled, dropped, folded, unscaled = set(), set(), [], []
    for tensor in (tensor for tensor in planned if not tensor.copied):
        name = scale_name(tensor.name)
        old = sources.get(name)
        replaceable = old is None or _is_tensor_scale(old, tensor)
        if tensor.format == NVFP4 and tensor.name in scalable and replaceable:
            scaled.add(tensor.name)
        elif tensor.format == NVFP4 and add_scales:
            unscaled.append(tensor.name)
        is_misapplied = spares_the_fork and name.endswith(APPLIED_TWICE_BY_THE_FORK)
        must_go = tensor.name in scaled or tensor.source in (NVFP4, F8_E4M3) or is_misapplied
        if old is not None and replaceable and must_go:
            sources[tensor.name] = _TimesItsScale(sources[tensor.name], old)
            both = name, scale_name(tensor.name, "input_scale")
            dropped |= {sources.pop(key).name for key in both if key in sources}
            folded.append(name)

    tensors: list[PlannedTensor] = []
    for tensor in planned:
        if tensor.name in scaled:
            name = scale_name(tensor.name)
            scale = PlannedTensor(
                name, (tensor.matrices,), F32, F32, "NVFP4 tensor scale", shard=tensor.shard
            )
            tensors += scale, replace(tensor, scale=name)
        elif tensor.name not in dropped:
            tensors.append(tensor)

    notes = []
    if folded:
        notes.append(f"folded into their weights, and left out with any input_scale: {some_of(folded)}")
    if unscaled:
        notes.append(f"NVFP4 without a tensor scale, which llama.cpp might ignore here: {some_of(unscaled)}")
    return Rescaled(tensors, sources, notes)


def _is_tensor_scale(scale: LazyTensor, weight: PlannedTensor) -> bool:
    return scale.format == F32 and scale.weights in (1, weight.matrices)


def _scalable(model: Model) -> set[str]:
    """The weights whose scale llama.cpp is known to apply."""
    kinds, names = APPLIED_SCALES.get(architecture_of(model), set()), {t.name for t in model.tensors}
    mtp = mtp_layers(model)  # stock llama.cpp does not run these blocks, so no test can vouch for them
    blocks = {block for name in names if (block := block_of(name)) is not None and block not in mtp}
    return {
        f"blk.{block}.{kind}.weight"
        for block in blocks
        for kind in kinds
        # Outside attention, the graph adds a bias first and so scales that too.
        if kind in _ATTENTION or f"blk.{block}.{kind}.bias" not in names
    }
