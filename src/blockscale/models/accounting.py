"""Before a GGUF is run: every key and tensor of it is used, known to be harmless, named, or refused."""

from dataclasses import replace

from blockscale.errors import BlockscaleError
from blockscale.files.model import Model
from blockscale.models.architecture import UnknownArchitectureError, network_for
from blockscale.models.blocks import block_of, scale_name
from blockscale.models.gguf.other_writers import TOWER_PREFIXES
from blockscale.models.gguf.unread_keys import account_for_keys
from blockscale.models.network import Network
from blockscale.models.structure import Structure
from blockscale.words import some_of

_FOR_ROUNDING_ACTIVATIONS = (".input_scale", ".k_scale", ".v_scale")
_OTHER_HEADS = ("mtp.", "cls.", "dense_2.", "dense_3.")


def accounted_for(model: Model) -> Model:
    try:
        network = network_for(model)
    except UnknownArchitectureError:  # each command has its own remedy for that
        return model
    unused = _unused_tensors(network, Structure(network))
    notes, warnings = account_for_keys(network)
    source = network.settings.source
    if inside := [name for name in unused if block_of(name) is not None or name.startswith("rope_")]:
        raise BlockscaleError(
            f"{source} has tensors that blockscale's {network.settings.architecture} has no place for, and "
            f"would be another model without them: {some_of(inside)}; "
            "quantize it without calibration, and run it with the program that it was made for"
        )
    if beside := [name for name in unused if name.startswith((*TOWER_PREFIXES, *_OTHER_HEADS))]:
        notes.append(f"not run, as they play no part in predicting the next token: {some_of(beside)}")
    if unknown := sorted(set(unused) - set(beside)):
        warnings.append(f"{source} has tensors that are not used, so results may differ: {some_of(unknown)}")
    return replace(model, notes=[*model.notes, *notes], warnings=[*model.warnings, *warnings])


def _unused_tensors(network: Network, structure: Structure) -> list[str]:
    """MTP blocks aside, since the next token does not depend on them."""
    matrices = [*structure.tables, *(own for t in (*structure.body, structure.head) for own in t.matrices)]
    used = network.parameters.found | {scale_name(matrix.name) for matrix in matrices}
    mtp = range(network.layers, network.layers + network.mtp_layers)
    return [
        name
        for name in network.parameters.tensors
        if not (name in used or block_of(name) in mtp or name.endswith(_FOR_ROUNDING_ACTIVATIONS))
    ]
