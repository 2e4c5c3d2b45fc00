"""Checkpoint tensors that no rule took. Each is either announced or an error."""

import re

from blockscale.errors import BlockscaleError
from blockscale.models.convert.mapping import CheckpointWeights, unwrapped
from blockscale.words import some_of

BLOCK = r"(layers|h)\."
# The first pattern that matches a name gives its note.
REASONS = {
    r"(visual|vision_\w+|audio_\w+|multi_modal_projector)\.": (
        "left out the vision or audio tower ({}), which llama.cpp loads from a separate, unquantized mmproj "
        "file; make that with llama.cpp's convert_hf_to_gguf.py --mmproj, or download one for this model"
    ),
    r".*(rotary_emb\.inv_freq|\.attn\.(masked_)?bias)$": "left out buffers that are not weights ({})",
}
MTP_DROPPED = {r"mtp\.": "left out the MTP head ({})"}
MTP_ONLY = {BLOCK: "left out the main model's blocks ({}): this is a draft file for use beside that model"}
OUTSIDE = {rf"(?!{BLOCK}|mtp\.)": "left out tensors that are no part of the language model ({})"}


def account_for_leftovers(weights: CheckpointWeights, *, has_mtp: bool, has_blocks: bool) -> list[str]:
    """The notes. An unknown tensor inside a block would change the model's output, so it is refused."""
    reasons = REASONS | ({} if has_mtp else MTP_DROPPED) | ({} if has_blocks else MTP_ONLY) | OUTSIDE
    names = weights.left_over()
    notes = []
    for pattern, note in reasons.items():
        matching = {name for name in names if re.match(pattern, unwrapped(name))}
        if matching:
            notes.append(note.format(some_of(sorted(matching), 3 if pattern in OUTSIDE else 1)))
            names = [name for name in names if name not in matching]
    if names:
        raise BlockscaleError(
            f"{weights.source}: the architecture in config.json has no place for {some_of(names)}; "
            "check that config.json belongs to these weights, or convert them with llama.cpp first"
        )
    return notes
