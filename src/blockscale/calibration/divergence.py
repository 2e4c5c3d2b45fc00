"""KL divergence between models that are never whole in memory."""

from collections.abc import Sequence

import numpy as np

from blockscale.evaluation.layerwise import block_recorder, embed_chunks, run_chunks
from blockscale.models.forward.network import Network
from blockscale.ops import reductions

_SLICE_LOGITS = 2**22


def final_states(network: Network, chunks: np.ndarray) -> np.ndarray:
    stream = embed_chunks(network, chunks)
    for index in range(network.layers):
        run_chunks(network, block_recorder(network, index), stream, out=stream)
        network.weights.unload()
    run_chunks(network, network.final_norm, stream, out=stream)
    return stream


def divergences(
    base: Network, base_states: np.ndarray, others: Sequence[tuple[Network, np.ndarray]]
) -> np.ndarray:
    """[others, tokens], for final states of [tokens, width]. Tokens that overflow the base are left out."""
    usable = np.flatnonzero(np.isfinite(base_states).all(axis=1))
    result, rows = np.empty((len(others), len(usable))), max(16, _SLICE_LOGITS // base.vocabulary_size)
    for first in range(0, len(usable), rows):
        tokens = usable[first : first + rows]
        expected = reductions.log_softmax(base.logits(base_states[tokens]), -1)
        probabilities = np.exp(expected)
        entropy_term = np.einsum("ij,ij->i", probabilities, expected, dtype=np.float64)
        for number, (network, states) in enumerate(others):
            found = reductions.log_softmax(network.logits(states[tokens]), -1)
            found *= probabilities
            result[number, first : first + rows] = entropy_term - reductions.sum(found, -1, dtype=np.float64)
    return np.maximum(result, 0)
