"""What calibration achieved: KL divergence from the source on text that it was not fitted to."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from blockscale.calibration.divergence import divergences, final_states
from blockscale.files.model import LazyTensor, Model
from blockscale.models.architecture import network_for
from blockscale.models.forward.weights import Weights
from blockscale.planning.result import Divergence
from blockscale.progress import Observer


def compare(
    source: Model,
    variants: Sequence[Mapping[str, LazyTensor]],
    chunks: np.ndarray,
    threads: int,
    observer: Observer,
) -> list[Divergence | None]:
    """Over the second half of each chunk, as `blockscale eval` scores it."""
    observer.started("Checking", 0, len(variants) + 2)
    runs = []
    for model in (source, *(replace(source, tensors=list(tensors.values())) for tensors in variants)):
        network = network_for(model, Weights(model, threads))
        runs.append(
            (network, final_states(network, chunks)[:, chunks.shape[1] // 2 :].reshape(-1, network.width))
        )
        observer.advanced(1)
    found = divergences(*runs[0], runs[1:])
    observer.advanced(1)
    return [
        Divergence(float(own.mean()), float(own.std() / np.sqrt(max(len(own) - 1, 1))), len(own))
        if len(own) and np.isfinite(own).all()
        else None
        for own in found
    ]
