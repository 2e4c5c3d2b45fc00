"""What calibration achieved: KL divergence from the source on text that it was not fitted to."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from blockscale.backends.cpu.runner import Runner
from blockscale.evaluation.divergence import mean_divergences
from blockscale.evaluation.layerwise import through_body
from blockscale.files.model import LazyTensor, Model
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
        runs.append(through_body(Runner(model, threads), chunks))
        observer.advanced(1)
    means = mean_divergences(runs[0], runs[1:], first=chunks.shape[1] // 2)
    observer.advanced(1)
    return [
        Divergence(own.value, own.error, own.count) if own.count and np.isfinite(own.value) else None
        for own in means
    ]
