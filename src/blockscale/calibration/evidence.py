"""What calibration achieved: KL divergence from the source on text that it was not fitted to."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from blockscale.backends.device import Device
from blockscale.backends.runner import Runner
from blockscale.calibration.snapshot import Snapshot
from blockscale.calibration.store import Store
from blockscale.evaluation.divergence import mean_divergences
from blockscale.evaluation.layerwise import Streams
from blockscale.files.model import LazyTensor, Model
from blockscale.planning.result import Divergence
from blockscale.progress import Observer

_UNIT = "check"


def compare(
    source: Model,
    variants: Sequence[Mapping[str, LazyTensor]],
    chunks: np.ndarray,
    store: Store,
    device: Device,
    observer: Observer,
) -> list[Divergence | None]:
    """Over the second half of each chunk, as `blockscale eval` scores it."""
    if (record := store.finished(_UNIT)) is None:
        models = source, *(replace(source, tensors=list(tensors.values())) for tensors in variants)
        snapshot = store.snapshot(_UNIT)
        base, *others = _through_bodies(
            [Runner(model, device) for model in models], chunks, snapshot, observer
        )
        record = [
            (own.value, own.error, own.count) if own.count and np.isfinite(own.value) else None
            for own in mean_divergences(base, others, first=chunks.shape[1] // 2)
        ]
        store.finish(_UNIT, record)
        snapshot.discard()
        observer.advanced(1)
    return [Divergence(*own) if own else None for own in record]


def _through_bodies(
    runners: Sequence[Runner], chunks: np.ndarray, snapshot: Snapshot, observer: Observer
) -> list[Streams]:
    """Side by side, a sublayer a step. One more step is announced, for the head."""
    (done, saved, _), depth = snapshot.load(), len(runners[0].structure.body)
    observer.started("Checking", done, depth + 1)
    everyone = {
        label: Streams.restored(runner, chunks, saved.pop(label))
        if done
        else Streams.embedded(runner, chunks)
        for label, runner in zip(map(str, range(len(runners))), runners, strict=True)
    }
    for number in range(done, depth):
        for streams in everyone.values():
            streams.advance(streams.runner.structure.body[number])
            streams.runner.weights.unload()
        snapshot.offer(number + 1, {label: streams.arrays for label, streams in everyone.items()})
        observer.advanced(1)
    return list(everyone.values())
